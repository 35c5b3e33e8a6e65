"""The queue in Redis. Lua scripts make every change of a job's state, and a typed function wraps each script."""
