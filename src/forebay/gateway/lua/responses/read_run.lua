-- read_run: reads on in the stream of a response's job. Returns whether the job is in the queue, the number of the run,
-- and segments from `call.start`, or from the first if the run is not `call.number`.
-- uses: records

local MOST = 256

allow_oom()
local key, segments = item_key(call.id), segments_key(call.id)
local run, known = redis.call('LINDEX', segments, 0), redis.call('HMGET', key, 'tenant', 'run', 'runs')
local number = tonumber(known[3]) or 0
if known[1] and run and run ~= known[2] then
  number = number + 1
  redis.call('HSET', key, 'run', run, 'runs', number)
end
local first = number == call.number and call.start + 1 or 1
return {is_queued(call.id) and 1 or 0, number, redis.call('LRANGE', segments, first, first + MOST - 1)}
