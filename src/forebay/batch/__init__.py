"""Runs a file or a folder through the queue, and keeps a journal of the results so that the run can resume."""
