-- Reading the state of the queue.

local MOST_TENANTS_READ = 1000

-- Calls `visit(lane, tenant, line's key, need)` for the lines of a queue.
local function each_line(queue, visit)
  for _, lane in ipairs(LANES) do
    for _, need in ipairs(redis.call('ZRANGE', needs_key(queue, lane), 0, -1)) do
      local group = group_of(queue, lane, need)
      for _, tenant in ipairs(redis.call('ZRANGE', tenants_key(group), 0, MOST_TENANTS_READ - 1)) do
        visit(lane, tenant, line_key(group, tenant), need)
      end
    end
  end
end

local function oldest_wait(queue)
  local oldest = now_ms()
  each_line(queue, function(_, _, line)
    local id = redis.call('ZRANGE', line, 0, 0)[1]
    oldest = math.min(oldest, id and tonumber(redis.call('HGET', job_key(id), 'since')) or oldest)
  end)
  return now_ms() - oldest
end

local function inbox_length(queue)
  local length = 0
  for _, key in ipairs(inbox_keys(queue)) do length = length + redis.call('LLEN', key) end
  return length
end

-- Returns 'waiting', 'delayed', or 'running' and the worker. It is nil for a job that the queue does not have.
local function stage_of(id)
  local job = redis.call('HMGET', job_key(id), 'queue', 'lane', 'need', 'tenant')
  if not job[1] then return nil end
  if redis.call('ZSCORE', DELAYED, id) then return 'delayed' end
  if redis.call('ZSCORE', line_key(group_of(job[1], job[2], job[3]), job[4]), id) then return 'waiting' end
  for _, worker in ipairs(redis.call('ZRANGE', WORKERS, 0, -1)) do
    if redis.call('HEXISTS', leases_key(worker), id) == 1 then return 'running', worker end
  end
end
