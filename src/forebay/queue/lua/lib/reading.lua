-- Reading the state of the queue.

local MOST_TENANTS_READ, MOST_LINES_READ, LINES_SAMPLED = 1000, 1000, 20

-- Returns the subqueues of one queue, or of all and of the asks.
local function all_subqueues(only_queue)
  local queues, groups = only_queue and {[only_queue] = true} or counts_in(BACKLOG), {}
  queues[''] = queues[''] or not only_queue or nil
  for queue in pairs(queues) do
    for _, group in ipairs(redis.call('ZRANGE', subqueues_key(queue), 0, -1)) do groups[#groups + 1] = group end
  end
  return groups
end

-- Calls `visit(place)` for the lines that are not held, of one queue or one tenant if those are given.
local function each_line(visit, only_queue, only_tenant, most_lines)
  for _, group in ipairs(all_subqueues(only_queue)) do
    local tenants = only_tenant and {only_tenant} or redis.call('ZRANGE', tenants_key(group), 0, MOST_TENANTS_READ - 1)
    for _, tenant in ipairs(tenants) do
      for _, name in ipairs(redis.call('ZRANGE', lines_key(group, tenant), 0, (most_lines or MOST_LINES_READ) - 1)) do
        visit(place_named(group, tenant, name))
      end
    end
  end
end

-- Calls `visit(place)` for the lines of the batches that are held.
local function each_held_line(visit)
  for _, id in ipairs(redis.call('SMEMBERS', HELD_BATCHES)) do
    local batch = batch_of(id)
    for _, group in ipairs(batch and groups_of(batch) or {}) do visit(place_in_group(group, batch.tenant, id)) end
  end
end

local function place_in(field) return place_in_group(string.match(field, '^(.*):([^:]*)$')) end

local function is_held_by_tenant(place)
  return place.queue ~= '' and terms_of(place.tenant).is_paused and not is_follow_up(place.need)
end

-- Calls `visit(place, rows, is_held, true)` for the rows that batches have yet to send, by subqueue and tenant.
local function each_unsent(visit)
  for field, rows in pairs((counts_in(UNSENT))) do
    visit(place_in(string.sub(field, 3)), rows, string.sub(field, 1, 1) == '1', true)
  end
end

-- Calls `visit(place, count, is_held, is_unsent)` for all that waits, by subqueue and tenant. A place may come again.
local function each_backlog(visit)
  local held = counts_in(HELD)
  for field, waiting in pairs((counts_in(WAITING))) do
    local place = place_in(field)
    local stopped = is_held_by_tenant(place) and waiting or held[field] or 0
    if stopped > 0 then visit(place, stopped, true) end
    if waiting > stopped then visit(place, waiting - stopped, false) end
  end
  each_unsent(visit)
end

local function wait_at(place)
  local id = redis.call('ZRANGE', place.line, 0, 0)[1]
  return now_ms() - (id and job_of(id) and job_of(id).since or now_ms())
end

local function oldest_wait(queue)
  local oldest = 0
  each_line(function(place)
    if not is_held_by_tenant(place) then oldest = math.max(oldest, wait_at(place)) end
  end, queue, nil, LINES_SAMPLED)
  return oldest
end

-- Returns the jobs that a worker has yet to take into the queue: those of plain Celery, and those of format 1.
local function inbox_length(queue)
  local length = tonumber(redis.call('HGET', V1_BACKLOG, queue)) or 0
  for _, key in ipairs(inbox_keys(queue)) do length = length + redis.call('LLEN', key) end
  return length
end

-- Returns 'waiting', 'delayed', or 'running' and the worker. It is nil for a job that the queue does not have.
local function stage_of(id)
  local place = place_of(id)
  if not place then return nil end
  if redis.call('ZSCORE', DELAYED, id) then return 'delayed' end
  if redis.call('ZSCORE', place.line, id) then return 'waiting' end
  for _, worker in ipairs(redis.call('ZRANGE', WORKERS, 0, -1)) do
    if redis.call('HEXISTS', leases_key(worker), id) == 1 then return 'running', worker end
  end
end
