"""Batches from spreadsheets, and their results as spreadsheets."""
