"""Traces, metrics and logs. None of them carries a prompt, an answer or a key."""
