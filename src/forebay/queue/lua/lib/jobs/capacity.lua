-- Whether a new job has room: in its flow, and in the whole queue, if need be at the cost of sheddable jobs.

local MOST_EVICTED, MOST_SPARED = 100, 5000

-- Returns a limit on capacity. A producer's own settings count too, since it may start before any worker.
local function capacity(name) return call.capacity and call.capacity[name] or policy().capacity[name] end

-- Describes a job as an "arrival", which is one job, or those of a group that have the same flow and need.
local function arrival_of(job, lane)
  return {lane = lane, tenant = job.tenant, need = job.need, jobs = 1, bytes = #ARGV[job.message],
    is_held = batch_for(job) and batch_for(job).feeder and batch_for(job).is_held}
end

-- Returns what the arrivals add to each flow, with '*' for all, and the flows in order.
local function added_by(arrivals)
  local added, flows = {}, {}
  for _, arrival in ipairs(arrivals) do
    for _, flow in ipairs({arrival.lane .. ':' .. arrival.tenant, '*'}) do
      if not added[flow] then
        added[flow] = {flow = flow, first = arrival, jobs = 0, bytes = 0}
        flows[#flows + 1] = flow ~= '*' and added[flow] or nil
      end
      added[flow].jobs, added[flow].bytes = added[flow].jobs + arrival.jobs, added[flow].bytes + arrival.bytes
    end
  end
  flows[#flows + 1] = added['*']
  return flows
end

local function limit_of(added, unit)
  if added.flow == '*' then return unit, capacity(unit) end
  return 'flow_' .. unit, unit == 'jobs' and terms_of(added.first.tenant).max_backlog or capacity('flow_' .. unit)
end

-- Returns how far over its limit a flow would be, in 'jobs' or in 'bytes'.
local function excess(added, unit)
  local _, most = limit_of(added, unit)
  return most and counted(unit == 'jobs' and FLOWS or FLOW_BYTES, added.flow) + added[unit] - most or 0
end

-- Returns the jobs to evict, which are those that would finish last, or nil if MOST_EVICTED would not make the room.
local function victims_for(jobs, bytes)
  local ranked, tenants, victims = redis.call('ZRANGE', SHED, 0, MOST_EVICTED - 1, 'REV', 'WITHSCORES'), {}, {}
  for i = 1, #ranked, 2 do tenants[#tenants + 1] = {name = ranked[i], finish = tonumber(ranked[i + 1]), taken = 0} end
  local spared = 0
  while #victims < jobs or bytes > 0 do
    local last
    for _, tenant in ipairs(tenants) do
      if tenant.finish and (not last or tenant.finish > last.finish) then last = tenant end
    end
    if not last or #victims == MOST_EVICTED or spared == MOST_SPARED then return nil end
    local id = redis.call('ZRANGE', evictable_key(last.name), last.taken, last.taken, 'REV')[1]
    local job = id and (job_of(id) or {})
    local batch = id and batch_of(job.batch)
    if batch and batch.is_moved and batch.lane ~= 'sheddable' then
      -- A change of lane leaves each job as it is, so this is where a promoted one stops being evictable.
      spare_from_eviction(id, last.name)
      spared = spared + 1
    elseif id then
      victims[#victims + 1] = {id = id, need = job.need or ':'}
      bytes = bytes - (job.bytes or 0)
      last.finish, last.taken = last.finish - (job.shed or 0) / terms_of(last.name).weight, last.taken + 1
    else
      last.finish = nil
    end
  end
  return victims
end

-- Returns a refusal that starts with 'large: ' if the arrivals would not fit even an empty queue.
local function refusal_for_size(flows)
  for i = #flows, 1, -1 do
    local added, is_group = flows[i], flows[#flows].jobs > 1
    for _, unit in ipairs(is_group and {'bytes', 'jobs'} or {'bytes'}) do
      local limit, most = limit_of(added, unit)
      if added[unit] > (most or math.huge) then
        count_event('refused', limit, added.first.lane, '', added.first.need)
        return string.format('large: %s %d %s, and capacity.%s is %d',
          is_group and 'The group has' or "The job's message is", added[unit], unit, limit, most)
      end
    end
  end
end

local function first_without_room(flows)
  for _, added in ipairs(flows) do
    for _, unit in ipairs({'jobs', 'bytes'}) do
      if excess(added, unit) > 0 then return added, unit end
    end
  end
end

-- Evicts jobs to make room for an arrival, but not for running jobs' children, which can take the total over.
local function evict_for(total, arrivals, limit)
  for _, arrival in ipairs(arrivals) do
    if arrival.lane == 'sheddable' then return false end
  end
  local lane = total.first.lane
  local victims = victims_for(math.min(excess(total, 'jobs'), total.jobs),
    math.min(excess(total, 'bytes'), total.bytes))
  for _, victim in ipairs(victims or {}) do
    stop_waiting(victim.id)
    count_event('evicted', limit, lane, 'sheddable', victim.need)
    end_unrun(victim.id, 'evicted', 'The queue was full, and this sheddable job made room for one in the lane ' .. lane)
  end
  return victims ~= nil
end

local MOST_WITHDRAWN, MOST_BATCHES_TRIED = 1000, 100

-- Makes room by taking out the rows of held batches, which would keep it for good. Their feeders send them again.
local function withdraw_held_rows(flows)
  local left = MOST_WITHDRAWN
  line_up()
  for _, id in ipairs(redis.call('SRANDMEMBER', HELD_BATCHES, MOST_BATCHES_TRIED)) do
    local batch, added = batch_of(id), first_without_room(flows)
    if not added then return end
    local may_help = batch and batch.feeder and (added.flow == '*' or added.first.tenant == batch.tenant)
    for _, group in ipairs(may_help and groups_of(batch) or {}) do
      while left > 0 and first_without_room(flows) do
        local last = redis.call('ZRANGE', line_key(group, batch.tenant, id), -1, -1)[1]
        if not (last and stop_waiting(last)) then break end
        remove_job(last)
        add(batch, 'withdrawn', 1)
        left = left - 1
      end
    end
  end
end

local has_expired_jobs = false

local function has_limits(tenant)
  return (call.capacity and next(call.capacity)) or next(policy().capacity) or terms_of(tenant).max_backlog
end

-- Returns nil if there is room. A refusal is 'full: ', or 'large: ' if no wait would help, and then the reason.
local function refusal_for_capacity(arrivals)
  if not (arrivals[2] or has_limits(arrivals[1].tenant)) then return nil end
  local flows = added_by(arrivals)
  local refusal = refusal_for_size(flows)
  if refusal then return refusal end
  if first_without_room(flows) and not has_expired_jobs then
    has_expired_jobs = true
    expire_jobs()
  end
  if first_without_room(flows) and not arrivals[1].is_held then withdraw_held_rows(flows) end
  local added, unit = first_without_room(flows)
  if not added then return nil end
  local limit, most = limit_of(added, unit)
  if added.flow == '*' and evict_for(added, arrivals, limit) then return nil end

  local lane, what = added.first.lane, flows[#flows].jobs > 1 and 'group' or 'job'
  count_event('refused', limit, lane, '', added.first.need)
  if added.flow == '*' then
    return string.format('full: The queue has no room for the %s within its capacity of %d %s', what, most, unit)
  end
  return string.format('full: The tenant has no room for the %s within its limit of %d %s in the lane %s',
    what, most, unit, lane)
end
