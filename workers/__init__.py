"""The deployed worker. Like `tasks`, it is built on the library as a user's own would be, and is not installed."""
