"""A request that may be killing its server. The queue's scripts count a job's deaths by the same two numbers."""

DEATHS_OF_A_SUSPECT = 2
"""Bystanders die with a killer, so from here on a server takes only one such request at a time."""
DEATHS_OF_A_KILLER = 4
