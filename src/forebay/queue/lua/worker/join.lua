-- join: brings Redis and a worker into agreement, at its start and after any doubt.
--
-- What Redis has for the worker and the worker does not know of (a claim whose reply was lost) goes back.
-- Returns the tokens that are really the worker's; it gives up the jobs of all others.
-- uses: accounts usage stock workers

allow_oom()
local worker = call.worker
-- A join that was delayed on its way must not undo the calls that overtook it.
if call.step > (flags().step or 0) then
  take_back(worker, {leases = set_of(call.leases), permits = set_of(call.permits)})
  redis.call('SET', step_key(worker), call.step)
  redis.call('ZADD', WORKERS, now_ms() + call.hold_ms, worker)
  redis.call('SREM', GRACED, worker)
  if call.policy and redis.call('HEXISTS', POLICIES, worker) == 0 then
    redis.call('HSET', POLICIES, worker,
      cjson.encode({joined = next_sequence(), policy = call.policy, weights = call.weights, keeping = call.keeping}))
    merge_policies()
  elseif call.keeping and not call.policy then
    redis.call('SET', RETENTION, cjson.encode(call.keeping))
  end
  -- So that a worker which does not know these names leaves their jobs for one that does.
  call_for_all('SADD', MODELS, call.declared or {})
  wake_workers(worker)
end
return redis.call('HVALS', leases_key(worker))
