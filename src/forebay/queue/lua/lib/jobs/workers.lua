-- What a worker holds: its permits, its leases, and the deaths that its jobs were present at.

local DEATHS_OF_A_SUSPECT = 2

-- Reads all that the return of these permits will need, with a few commands.
local function expect_returns(permits)
  local tenants, seen = {}, {}
  expect_record(SURVEYS)
  expect_record(PREFIX_SIZES)
  for _, permit in pairs(permits) do
    local account = account_name(permit.pool, permit.lane, permit.tenant)
    expect_server(permit.server)
    if permit.batch then expect_record(batch_name(permit.batch)) end
    if not seen[account] then
      seen[account], tenants[#tenants + 1] = true, permit.tenant
      expect_record(account)
      expect_record(lane_name(permit.pool, permit.lane))
      expect_record(pool_name(permit.pool))
      if has_rates(permit.lane) then expect_record(rate_name(permit.tenant)) end
    end
  end
  read_terms(tenants)
end

-- Ends permits, whether they are out or still asked for. `uses` says in the same order what became of some.
local function release(worker, names, uses)
  local permits, is_released = {}, {}
  for i, text in ipairs(call_for_all('HMGET', permits_key(worker), names)) do
    permits[i], is_released[names[i]] = text and not is_released[names[i]] and cmsgpack.unpack(text) or nil, true
  end
  call_for_all('HDEL', permits_key(worker), names)
  expect_returns(permits)
  for i, name in ipairs(names) do
    local ask = not permits[i] and redis.call('HGET', asks_key(worker), name)
    if ask then
      redis.call('HDEL', asks_key(worker), name)
      ask = cjson.decode(ask)
      leave_line(worker .. '/' .. name, place_at('', ask[1], ask[2], ask[3], ask[7]))
    elseif permits[i] then
      return_permit(permits[i], uses[i])
    end
  end
  correct_lines()
end

-- A child does not count against its tenant's cap, or parents that wait for theirs could fill it for good.
local is_capped_task = memoize(function(need)
  return string.find((string.gsub(need, '^suspect:', '')), '^task:[^:]*$') ~= nil
end)

local function uncount_task(id)
  local job = job_of(id)
  if job and is_capped_task(job.need) then
    count(IN_FLIGHT, 'tasks:' .. job.tenant, -1)
    unpark_if_capped(job.tenant)
  end
end

local function end_lease(worker, id)
  redis.call('HDEL', leases_key(worker), id)
  uncount_task(id)
end

-- Fences a running job, and tells its worker. Its permit stays out until the worker has closed the request.
local function stop_running(worker, id)
  redis.call('RPUSH', stops_key(worker), redis.call('HGET', leases_key(worker), id))
  end_lease(worker, id)
  redis.call('PUBLISH', WAKE, '+' .. worker)
end

-- Notes that a leased job's worker or server died, and returns the deaths that count against the job. Innocent jobs die
-- with a killer, so a death counts against a suspect only if no other was at work.
local function note_death(id, was_only_suspect)
  local job = job_of(id)
  local deaths = job and job.deaths or 0
  if not job or (deaths >= DEATHS_OF_A_SUSPECT and not was_only_suspect) then return deaths end
  job.deaths = deaths + 1
  if job.deaths == DEATHS_OF_A_SUSPECT then job.need = 'suspect:' .. job.need end
  save_job(id)
  return job.deaths
end

-- Returns to the queue all that `worker` holds, except the lease tokens and permits in `kept`.
local function take_back(worker, kept)
  local leases = redis.call('HGETALL', leases_key(worker))
  for i = 1, #leases, 2 do
    if not kept.leases[leases[i + 1]] then
      end_lease(worker, leases[i])
      put_back_after_run(leases[i], 0)
    end
  end
  local lost = {}
  for _, key in ipairs({permits_key(worker), asks_key(worker)}) do
    for _, permit in ipairs(redis.call('HKEYS', key)) do
      if not kept.permits[permit] then lost[#lost + 1] = permit end
    end
  end
  release(worker, lost, {})
  redis.call('DEL', grants_key(worker), stops_key(worker))
end

-- Merges the workers' settings. The newest decides, but a term that it does not set stands while another sets it.
local function merge_policies()
  local all = {}
  for i, text in ipairs(redis.call('HVALS', POLICIES)) do all[i] = cjson.decode(text) end
  if not all[1] then return end
  table.sort(all, function(one, other) return one.joined < other.joined end)
  local newest, capacity, lanes, weights = all[#all], {}, {}, {}
  for _, each in ipairs(all) do
    local sources = {[capacity] = each.policy.capacity, [lanes] = each.policy.lanes, [weights] = each.weights}
    for merged, own in pairs(sources) do
      for name, value in pairs(own) do merged[name] = value end
    end
  end
  newest.policy.capacity, newest.policy.lanes, newest.policy.is_unweighted = capacity, lanes, not next(weights)
  policy().is_unweighted = not next(weights)
  redis.call('SET', POLICY, cjson.encode(newest.policy))
  if newest.keeping then redis.call('SET', RETENTION, cjson.encode(newest.keeping)) end
  redis.call('DEL', WEIGHTS)
  for tenant, weight in pairs(weights) do
    redis.call('HSET', WEIGHTS, tenant, weight)
    rank_for_eviction(tenant)
  end
end

local function remove_worker(worker)
  take_back(worker, {leases = {}, permits = {}})
  redis.call('ZREM', WORKERS, worker)
  redis.call('SREM', GRACED, worker)
  redis.call('DEL', step_key(worker))
  for _, key in ipairs({REPORTS, SUSPECT_SLOTS, WANTS}) do redis.call('HDEL', key, worker) end
  if redis.call('HDEL', POLICIES, worker) == 1 then merge_policies() end
end

-- Checks the number of a worker's call. A gap means that its leases lapsed or that Redis lost writes, and a repeat that
-- a reply was lost. Either way the worker has to join again.
local function take_step()
  if flags().step ~= call.step - 1 then return false end
  redis.call('SET', step_key(call.worker), call.step)
  return true
end
