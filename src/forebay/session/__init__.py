"""A worker's or a gateway's membership of the queue: joining, claiming, finishing, and its heartbeat."""
