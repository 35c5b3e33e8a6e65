-- Staying under Redis's `maxmemory`. Nothing that Redis does itself stops results from passing it.

-- The gap between the two lets a backlog that has filled Redis start to run. The rest is kept for critical work.
local NEW_JOBS_SHARE, RUNNING_SHARE = 0.75, 0.85
local OVERDRAFT_SHARE = 0.1
local GROWING_BYTES = 65536

-- `used` and `limit` in bytes, or false if there is no limit or this user may not run INFO.
local memory = remembering(function()
  if redis.call('EXISTS', UNLIMITED) == 1 then return false end
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return false end
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  if field('maxmemory') == 0 then
    redis.pcall('SET', UNLIMITED, 1, 'PX', 1000)
    return false
  end
  return {limit = field('maxmemory'), used = field('used_memory') - field('mem_not_counted_for_evict')}
end)

-- The answers that were in flight can take Redis past its limit, and critical work has some room even then.
local function is_within_overdraft()
  redis.call('SET', OVERDRAWN, memory().used, 'NX')
  return memory().used < redis.call('GET', OVERDRAWN) + OVERDRAFT_SHARE * memory().limit
end

-- A refusal for `admit` if Redis has no memory for a new job of that lane.
local function refusal_for_memory(lane)
  if not memory() then return nil end
  local used, limit = memory().used, memory().limit
  if used < limit then redis.call('DEL', OVERDRAWN) end
  if used < NEW_JOBS_SHARE * limit or (lane == 'critical' and (used < limit or is_within_overdraft())) then return nil end
  return string.format('full: Redis uses %d%% of its maxmemory, and takes no new job in the lane %s. Room comes back '
    .. 'as results are forgotten or expire, or when maxmemory is raised.', 100 * used / limit, lane)
end

-- Follows whether the jobs of the lower lanes leave more in Redis than their messages took. `added` is in bytes.
local function note_growth(added, jobs)
  if jobs == 0 or not memory() then return end
  local growth = record(GROWTH, 86400)
  growth.each = math.max(added / jobs, 0.9 * (growth.each or 0) + 0.1 * added / jobs)
  growth.lately = math.max(math.min((growth.lately or 0) + added, 2 * GROWING_BYTES + 4 * math.max(growth.each, 0)), 0)
end

-- How many more jobs of the lower lanes may start. Those that free memory by ending are never held back.
local room_for_results = remembering(function()
  local growth = memory() and record(GROWTH, 86400) or {}
  if (growth.lately or 0) < GROWING_BYTES or growth.each <= 0 then return math.huge end
  local spare, running = RUNNING_SHARE * memory().limit - memory().used, 0
  for _, worker in ipairs(redis.call('ZRANGE', WORKERS, 0, -1)) do
    running = running + redis.call('HLEN', leases_key(worker))
  end
  -- Parents that wait for their children count as running, and must not shut those out while there is room.
  return math.max(spare / growth.each - running, spare > 0 and (running == 0 or spare >= growth.each) and 1 or 0)
end)
