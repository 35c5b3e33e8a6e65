-- Staying under Redis's `maxmemory`. Nothing that Redis does itself stops results from passing it.

-- Of maxmemory. The gap between the first two lets a backlog that has filled Redis start to run. The rest is kept for
-- critical work.
local SHARES = {new_jobs = 0.75, running = 0.85, rerun = 0.95, overdraft = 0.1, reusable = 0.05}
local GROWING_BYTES = 65536

-- `used` and `limit` in bytes, or false if there is no limit or this user may not run INFO.
local memory = memoize(function()
  if flags().is_unlimited then return false end
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return false end
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  if field('maxmemory') == 0 then
    redis.pcall('SET', UNLIMITED, 1, 'PX', 1000)
    return false
  end
  return {limit = field('maxmemory'), used = field('used_memory') - field('mem_not_counted_for_evict')}
end)

-- Returns whether critical work still has room, which it has even when answers in flight took Redis past its limit.
local function is_within_overdraft()
  redis.call('SET', OVERDRAWN, memory().used, 'NX')
  return memory().used < redis.call('GET', OVERDRAWN) + SHARES.overdraft * memory().limit
end

-- Returns a refusal for `admit` if Redis has no memory for a new job of that lane.
local function refusal_for_memory(lane)
  if not memory() then return nil end
  local used, limit = memory().used, memory().limit
  if used < limit then redis.call('DEL', OVERDRAWN) end
  if used < SHARES.new_jobs * limit or (lane == 'critical' and (used < limit or is_within_overdraft())) then
    return nil
  end
  return string.format('full: Redis uses %d%% of its maxmemory, and takes no new job in the lane %s. Room comes back '
    .. 'as results are forgotten or expire, or when maxmemory is raised.', 100 * used / limit, lane)
end

local function growth_name_of(need) return growth_name((string.gsub(need, '^suspect:', ''))) end

local growth_of = memoize(function(need) return peek_record(growth_name_of(need)) end)

-- Follows whether a need's jobs leave more in Redis than their messages took. `added` is in bytes.
local function note_growth(need, added, jobs)
  if not memory() then return end
  local growth = record(growth_name_of(need), 86400)
  growth.each = math.max(added / jobs, 0.9 * (growth.each or 0) + 0.1 * added / jobs)
  growth.lately = math.max(math.min((growth.lately or 0) + added, 2 * GROWING_BYTES + 4 * math.max(growth.each, 0)), 0)
end

local function spare_memory() return SHARES.running * memory().limit - memory().used end

-- Notes freed memory that may be used again. A backlog alone can take Redis past the mark, and only running it frees
-- that memory.
local function note_forgotten(bytes)
  if bytes == 0 or not memory() or spare_memory() > 0 then return end
  local freed = record(FREED, 3600)
  freed.bytes = math.min((freed.bytes or 0) + bytes, SHARES.reusable * memory().limit)
end

local jobs_running = memoize(function()
  local running = 0
  for _, worker in ipairs(redis.call('ZRANGE', WORKERS, 0, -1)) do
    running = running + redis.call('HLEN', leases_key(worker))
  end
  return running
end)

-- Returns the bytes that the end of such a job is expected to add, or 0 if that is too little to matter.
local function expected_growth(need)
  if not memory() then return 0 end
  local growth = growth_of(need)
  return (growth.lately or 0) >= GROWING_BYTES and math.max(growth.each, 0) or 0
end

-- Returns whether a job of a lower lane may start. `started` are those that this claim has taken so far.
local function has_room_for_result(need, started)
  local each = expected_growth(need)
  if each == 0 or (jobs_running() + started + 1) * each <= spare_memory() then return true end
  if spare_memory() <= 0 then return (record(FREED, 3600).bytes or 0) >= each end
  if started > 0 then return false end
  -- Parents that wait for their children count as running, and must not shut those out while there is room.
  local out = 0
  for _, lane in ipairs(LANES) do out = out + counted(STOCK_LANES, lane .. ':' .. subject_of(need)) end
  return jobs_running() == 0 or (out + 1) * each <= spare_memory() or (out == 0 and each < GROWING_BYTES)
end

-- Returns whether an overtaken job may run again. A reader that takes results in order frees nothing until it ends.
local function has_room_to_run_again(id, need, started)
  return (job_of(id) or {}).has_run
    and (jobs_running() + started + 1) * expected_growth(need) <= SHARES.rerun * memory().limit - memory().used
end

local function take_room_for_result(need)
  local each = expected_growth(need)
  if each == 0 then return end
  local freed = record(FREED, 3600)
  freed.bytes = spare_memory() <= 0 and freed.bytes and freed.bytes - each or nil
end
