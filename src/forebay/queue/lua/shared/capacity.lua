-- Whether a new job has room: in its flow, and in the whole queue, if need be at the cost of sheddable jobs.

local MOST_EVICTED = 100

-- A producer's own settings count too, since it may be at work before any worker is.
local function capacity(name) return call.capacity and call.capacity[name] or policy().capacity[name] end

-- How far over its limits a flow would be with the job, in jobs and in bytes.
local function excess(flow, bytes, most_jobs, most_bytes)
  return most_jobs and counted(FLOWS, flow) + 1 - most_jobs or 0,
    most_bytes and counted(FLOW_BYTES, flow) + bytes - most_bytes or 0
end

-- The jobs that would finish last, as many as make the room. Nil if MOST_EVICTED would not. It changes nothing.
local function victims_for(jobs, bytes)
  local ranked, tenants, victims = redis.call('ZRANGE', SHED, 0, MOST_EVICTED - 1, 'REV', 'WITHSCORES'), {}, {}
  for i = 1, #ranked, 2 do tenants[#tenants + 1] = {name = ranked[i], finish = tonumber(ranked[i + 1]), taken = 0} end
  while #victims < jobs or bytes > 0 do
    local last
    for _, tenant in ipairs(tenants) do
      if tenant.finish and (not last or tenant.finish > last.finish) then last = tenant end
    end
    if not last or #victims == MOST_EVICTED then return nil end
    local id = redis.call('ZRANGE', evictable_key(last.name), last.taken, last.taken, 'REV')[1]
    if id then
      local job = redis.call('HMGET', job_key(id), 'bytes', 'shed', 'need')
      victims[#victims + 1] = {id = id, need = job[3] or ':'}
      bytes = bytes - (job[1] or 0)
      last.finish, last.taken = last.finish - (job[2] or 0) / terms_of(last.name).weight, last.taken + 1
    else
      last.finish = nil
    end
  end
  return victims
end

-- The name of the limit that leaves no room, and its value.
local function limit_reached(job, lane)
  local own, size = terms_of(job.tenant).max_backlog, #ARGV[job.message]
  local jobs, bytes = excess(lane .. ':' .. job.tenant, size, own or capacity('flow_jobs'), capacity('flow_bytes'))
  if jobs > 0 then return 'flow_jobs', own or capacity('flow_jobs') end
  if bytes > 0 then return 'flow_bytes', capacity('flow_bytes') end
  jobs, bytes = excess('*', size, capacity('jobs'), capacity('bytes'))
  if jobs > 0 or bytes > 0 then
    return jobs > 0 and 'jobs' or 'bytes', capacity(jobs > 0 and 'jobs' or 'bytes'), jobs, bytes
  end
end

local has_expired_jobs = false

-- For `admit`. A refusal is 'full: ', or 'large: ' if no wait would help, and then the reason in words.
local function refusal_of(job, lane)
  for _, limit in ipairs({'bytes', 'flow_bytes'}) do
    if #ARGV[job.message] > (capacity(limit) or math.huge) then
      count_event('refused', limit, lane, '', job.need)
      return string.format("large: The job's message is %d bytes, and capacity.%s is %d",
        #ARGV[job.message], limit, capacity(limit))
    end
  end
  local limit, most, jobs, bytes = limit_reached(job, lane)
  if limit and not has_expired_jobs then
    has_expired_jobs = true
    expire_jobs()
    return refusal_of(job, lane)
  end
  if not limit then return nil end

  -- Running jobs' children can take the total past its capacity. An arrival makes room for itself, not for those.
  local victims = jobs and lane ~= 'sheddable' and victims_for(math.min(jobs, 1), math.min(bytes, #ARGV[job.message]))
  for _, victim in ipairs(victims or {}) do
    stop_waiting(victim.id)
    count_event('evicted', limit, lane, 'sheddable', victim.need)
    settle(victim.id, 'evicted', 'The queue was full, and this sheddable job made room for one in the lane ' .. lane)
  end
  if victims then return nil end

  count_event('refused', limit, lane, '', job.need)
  local amount = string.format('%d %s', most, string.match(limit, '%a+$'))
  if jobs then return 'full: The queue has no room for the job within its capacity of ' .. amount end
  return 'full: The tenant has no room for the job within its limit of ' .. amount .. ' in the lane ' .. lane
end
