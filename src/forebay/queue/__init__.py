"""The queue in Redis: Lua scripts own every change of a job's state, and typed methods wrap them."""
