-- Reading the state of the queue.

local MOST_TENANTS_READ, MOST_LINES_READ = 1000, 5000

-- Calls `visit(place)` for the lines that are not held, of one queue or one tenant if those are given.
local function each_line(visit, only_queue, only_tenant)
  for _, group in ipairs(redis.call('ZRANGE', SUBQUEUES, 0, -1)) do
    local queue, lane, need = parts_of(group)
    local tenants = queue ~= (only_queue or queue) and {} or only_tenant and {only_tenant}
      or redis.call('ZRANGE', tenants_key(group), 0, MOST_TENANTS_READ - 1)
    for _, tenant in ipairs(tenants) do
      for _, batch in ipairs(redis.call('ZRANGE', lines_key(group, tenant), 0, MOST_LINES_READ - 1)) do
        visit(place_at(queue, lane, need, tenant, batch))
      end
    end
  end
end

-- Calls `visit(place)` for the lines of the batches that are held.
local function each_held_line(visit)
  for _, id in ipairs(redis.call('SMEMBERS', HELD_BATCHES)) do
    local batch = batch_of(id)
    for _, group in ipairs(batch and groups_of(batch) or {}) do
      local queue, lane, need = parts_of(group)
      visit(place_at(queue, lane, need, batch.tenant, id))
    end
  end
end

-- Calls `visit(place, rows, is_held)` for each batch with rows that are not in Redis yet.
local function each_unsent(visit)
  for _, id in ipairs(redis.call('ZRANGE', FED_BATCHES, 0, -1)) do
    local batch = batch_of(id)
    if batch and unsent_rows(batch) > 0 then
      local queue, need = string.match(batch.label or 'forebay:rows:', '^([^:]*):(.*)$')
      visit(place_at(queue, batch.lane, need, batch.tenant, id), unsent_rows(batch), batch.is_held ~= nil)
    end
  end
end

-- Calls `visit(place, count, is_held)` for all that waits. A place comes twice if its batch has more rows to send.
local function each_backlog(visit)
  each_line(function(place)
    local is_paused = terms_of(place.tenant).is_paused and place.queue ~= '' and not is_follow_up(place.need)
    visit(place, redis.call('ZCARD', place.line), is_paused or false)
  end)
  each_held_line(function(place) visit(place, redis.call('ZCARD', place.line), true) end)
  each_unsent(visit)
end

local function wait_at(place)
  local id = redis.call('ZRANGE', place.line, 0, 0)[1]
  return now_ms() - (id and tonumber(redis.call('HGET', job_key(id), 'since')) or now_ms())
end

local function oldest_wait(queue)
  local oldest = 0
  each_line(function(place)
    if not terms_of(place.tenant).is_paused then oldest = math.max(oldest, wait_at(place)) end
  end, queue)
  return oldest
end

local function waiting_in(queue) return counted(WAITING, queue) end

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
