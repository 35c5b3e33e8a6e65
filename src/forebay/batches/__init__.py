"""Feeding many jobs to the queue, and journalling their outcomes so that a run can resume."""
