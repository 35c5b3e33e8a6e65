-- join: brings Redis and a worker into agreement, at its start and after any doubt.
--
-- What Redis has for the worker and the worker does not know of (a claim whose reply was lost) goes back.
-- Returns the tokens that are really the worker's; it gives up the jobs of all others.
-- uses: accounts usage stock workers

go_on_when_full()
local worker = call.worker
-- A join that was delayed on its way must not undo the calls that overtook it.
if call.step > (tonumber(redis.call('HGET', STEPS, worker)) or 0) then
  take_back(worker, {leases = set_of(call.leases), permits = set_of(call.permits)})
  redis.call('HSET', STEPS, worker, call.step)
  redis.call('ZADD', WORKERS, now_ms() + call.hold_ms, worker)
  redis.call('SREM', GRACED, worker)
  if call.keeping then redis.call('SET', KEEPING, cjson.encode(call.keeping)) end
  if call.policy then
    redis.call('SET', POLICY, call.policy)
    redis.call('DEL', WEIGHTS)
    for tenant, weight in pairs(call.weights) do
      redis.call('HSET', WEIGHTS, tenant, weight)
      rank_for_eviction(tenant)
    end
  end
  wake_workers(worker)
end
return redis.call('HVALS', leases_key(worker))
