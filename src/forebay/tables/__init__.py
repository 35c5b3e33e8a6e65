"""Rows of named values, read from and written to the files that people keep them in."""
