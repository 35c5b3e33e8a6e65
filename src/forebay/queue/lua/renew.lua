-- renew: extends all of one worker's leases and permits, and takes back those of workers that fell silent.
-- Returns the milliseconds until the next worker's would lapse, or -1.

local now = now_ms()
local deadline = tonumber(redis.call('ZSCORE', WORKERS, call.worker))

if deadline and deadline < now then
  -- This worker's own hold lapsed and nobody noticed, so it was probably Redis that was away.
  -- The others get the time to come back as well.
  for _, worker in ipairs(redis.call('ZRANGE', WORKERS, 0, -1)) do
    redis.call('ZADD', WORKERS, 'GT', now + call.hold_ms, worker)
  end
elseif deadline then
  redis.call('ZADD', WORKERS, now + call.hold_ms, call.worker)
end

for _, worker in ipairs(redis.call('ZRANGE', WORKERS, '-inf', now, 'BYSCORE')) do remove_worker(worker) end
wake_workers()

local soonest = redis.call('ZRANGE', WORKERS, 0, 0, 'WITHSCORES')[2]
return soonest and soonest - now or -1
