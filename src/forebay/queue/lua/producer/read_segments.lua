-- read_segments: reads on in a job's streamed answer. Returns the run that it is from, and some segments.

local MOST = 256

allow_oom()
local key = segments_key(call.id)
local run = redis.call('LINDEX', key, 0) or ''
local first = run == call.run and call.start + 1 or 1
return {run, redis.call('LRANGE', key, first, first + MOST - 1)}
