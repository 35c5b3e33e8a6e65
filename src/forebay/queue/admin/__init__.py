"""What operators read from the queue and change in it."""
