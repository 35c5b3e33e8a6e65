"""The public client, which calls inference servers directly or from inside a task."""
