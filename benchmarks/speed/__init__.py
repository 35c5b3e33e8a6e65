"""What Forebay costs, beside other queues and beside no queue."""
