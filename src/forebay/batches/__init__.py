"""Files of requests: reading rows, feeding them to the queue, and journalling their outcomes."""
