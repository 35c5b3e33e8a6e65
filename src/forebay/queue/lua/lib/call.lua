-- What every script starts with: its call, the clock, and the waking of workers.
--
-- ARGV[1] is the call as JSON. Messages and results follow it, and the call names them by index,
-- so that Redis never parses them.

local call = cjson.decode(ARGV[1])

local clock
local function now_ms()
  clock = clock or redis.call('TIME')
  return clock[1] * 1000 + math.floor(clock[2] / 1000)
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

-- Runs one command for many fields, in parts of the few thousand values that Lua can pass at once. That costs a
-- fraction of a command for each. For HMGET it returns the values by their fields.
local function call_for_all(command, key, values)
  local replies = {}
  for start = 1, #values, 1000 do
    local reply = redis.call(command, key, unpack(values, start, math.min(start + 999, #values)))
    if command == 'HMGET' then
      for i, value in ipairs(reply) do replies[values[start + i - 1]] = value end
    end
  end
  return replies
end

-- Lets the script run at `maxmemory`, where Redis refuses one only if its first write allocates. This deletes a dummy
-- key first, so accepted jobs keep moving. (The flag for this, allow-oom, needs Redis 7.)
local function allow_oom() redis.call('DEL', NOTHING) end

local keeping = memoize(function()
  return cjson.decode(redis.call('GET', RETENTION) or
    '{"results": 604800, "by_group": true, "dead_seconds": 604800,'
    .. ' "dead_jobs": 10000, "dead_bytes": 268435456}')
end)

-- Returns the seconds to keep a result, with 0 for ever. A command has no Celery app, so the workers' value holds.
local function result_ttl() return call.ttl or keeping().results end

-- Waking. Flags keep a busy system quiet: nothing is published while no worker is waiting for it.

local has_new_job, must_wake, has_free_stock = false, false, false

local function wake_workers(sender)
  local wake = must_wake
  if has_new_job and redis.call('DEL', IDLE_WORKERS) == 1 then wake = true end
  if has_free_stock and redis.call('DEL', BLOCKED_WORKERS) == 1 then wake = true end
  if wake then redis.call('PUBLISH', WAKE, sender and '-' .. sender or '*') end
end
