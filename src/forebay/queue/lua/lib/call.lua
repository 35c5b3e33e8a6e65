-- What every script starts with: its call, the clock, and the waking of workers.
--
-- ARGV[1] is the call as JSON. Messages and results follow it, and the call names them by index,
-- so that Redis never parses them.

local call = cjson.decode(ARGV[1])

local started_ms
local function now_ms()
  if not started_ms then
    local clock = redis.call('TIME')
    started_ms = clock[1] * 1000 + math.floor(clock[2] / 1000)
  end
  return started_ms
end

-- Makes a function of at most one argument that works each answer out once in a script.
local function memoize(work_out)
  local answers = {}
  return function(key)
    local answer = answers[key or true]
    if answer == nil then
      answer = work_out(key)
      answers[key or true] = answer
    end
    return answer
  end
end

-- YYYY-MM-DD in UTC. Scripts have no calendar. Years are counted from March here, which puts a leap day last.
local today = memoize(function()
  local day = math.floor(now_ms() / 86400000) + 719468
  local function days_before(year)
    return 365 * year + math.floor(year / 4) - math.floor(year / 100) + math.floor(year / 400)
  end
  local year = math.floor((day + 2) / 365.2425)
  if days_before(year) > day then year = year - 1 end
  day = day - days_before(year)
  local month = math.floor((5 * day + 2) / 153)
  return string.format('%d-%02d-%02d', year + (month >= 10 and 1 or 0), (month + 2) % 12 + 1,
    day - math.floor((153 * month + 2) / 5) + 1)
end)

local function set_of(list)
  local set = {}
  for _, item in ipairs(list) do set[item] = true end
  return set
end

local function append(list, first, second)
  local size = #list
  list[size + 1], list[size + 2] = first, second
end

-- Lua can pass only some thousand values at once.
local AT_ONCE = 1000

-- Runs one command for many fields of a key, which costs a fraction of a command for each. With no key they are keys.
-- It returns the values of an HMGET or an MGET in their order, and otherwise the sum of the numbers that come back.
local function call_for_all(command, key, values)
  local is_read = command == 'HMGET' or command == 'MGET'
  local all = is_read and {} or 0
  for start = 1, #values, AT_ONCE do
    local last = math.min(start + AT_ONCE - 1, #values)
    local reply = key and redis.call(command, key, unpack(values, start, last))
      or redis.call(command, unpack(values, start, last))
    if not is_read then
      all = all + (tonumber(reply) or 0)
    elseif start == 1 then
      all = reply
    else
      for i = 1, #reply do all[start + i - 1] = reply[i] end
    end
  end
  return all
end

local has_written = false

-- Lets the script run at `maxmemory`, where Redis refuses one only if its first write allocates. This deletes a dummy
-- key first, so accepted jobs keep moving. (The flag for this, allow-oom, needs Redis 7.)
local function allow_oom()
  redis.call('DEL', NOTHING)
  has_written = true
end

-- The small keys that most scripts need, as they were before this one.
local flags = memoize(function()
  local values = redis.call('MGET', POLICY, RETENTION, UNLIMITED, IDLE_WORKERS, BLOCKED_WORKERS, ASKING, HOLDING,
    SEQUENCE, step_key(call.worker or ''))
  return {policy = values[1], retention = values[2], is_unlimited = values[3], has_idle = values[4],
    blocked_since = values[5], is_asking = values[6], is_holding = values[7], sequence = tonumber(values[8]) or 0,
    step = tonumber(values[9])}
end)

local keeping = memoize(function()
  return cjson.decode(flags().retention or
    '{"results": 604800, "by_group": true, "dead_seconds": 604800,'
    .. ' "dead_jobs": 10000, "dead_bytes": 268435456}')
end)

-- Returns the seconds to keep a result, with 0 for ever. A command has no Celery app, so the workers' value holds.
local function result_ttl() return call.ttl or keeping().results end

-- Waking. Flags keep a busy system quiet: nothing is published while no worker is waiting for it.

local has_new_job, must_wake, has_free_stock = false, false, false

local function wake_workers(sender)
  local wake = must_wake
  if has_new_job and flags().has_idle then
    redis.call('DEL', IDLE_WORKERS)
    wake, flags().has_idle = true, false
  end
  if has_free_stock and flags().blocked_since then
    redis.call('DEL', BLOCKED_WORKERS)
    wake, flags().blocked_since = true, false
  end
  if wake then redis.call('PUBLISH', WAKE, sender and '-' .. sender or '*') end
end
