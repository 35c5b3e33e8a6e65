"""The routes by which the console and other programs see and steer the queue."""
