-- Storing outcomes, and how long they are kept. Those of a group are kept from the end of its last job.

-- Celery writes `status` first, so the first bytes tell an outcome from a note of progress.
local FINAL = {SUCCESS = 'SUCCESS', FAILURE = 'FAILURE', REVOKED = 'REVOKED'}
local LEAST_TRACE_SECONDS = 3600
local MOST_RELEASED = 2000

local stored_now, held_results, ended_in, has_no_result, has_no_aliases = {}, {}, {}, {}, false

local function outcome_in(payload) return FINAL[string.match(payload, '^{"status": ?"(%u+)"')] end

local function outcome_of(id)
  return not has_no_result[id] and outcome_in(redis.call('GETRANGE', result_key(id), 0, 23)) or nil
end

-- Returns whether none of the jobs has a result and none of the other `keys` exists, which one command can tell.
local function are_all_absent(ids, keys)
  for _, id in ipairs(ids) do keys[#keys + 1] = result_key(id) end
  if call_for_all('EXISTS', nil, keys) > 0 then return false end
  for _, id in ipairs(ids) do has_no_result[id] = true end
  return true
end

-- Says that these jobs' results are about to be stored.
local function expect_results(ids) has_no_aliases = ids[1] and are_all_absent(ids, {ALIASES}) end

-- Redis is slow to write a number out.
local in_digits = memoize(function(number) return string.format('%d', number) end)

-- Leaves a mark that outlives the result, so that a reader can tell one that has expired from one yet to come.
local function leave_trace(id, seconds, ttl)
  redis.call('SET', trace_key(id), '', 'EX', in_digits(seconds + math.max(ttl, LEAST_TRACE_SECONDS)))
end

local function has_expired(id)
  return redis.call('EXISTS', trace_key(id)) == 1 and redis.call('EXISTS', result_key(id), job_key(id)) == 0
end

local has_aliases = memoize(function() return not has_no_aliases and redis.call('EXISTS', ALIASES) == 1 end)

-- Stores a job's state or outcome, unless it has an outcome already. That never changes.
local function store_result(id, payload)
  if outcome_of(id) then return end
  local key, ttl, is_final = result_key(id), held_results[id] and 0 or result_ttl(), outcome_in(payload)
  if ttl > 0 then redis.call('SET', key, payload, 'EX', in_digits(ttl)) else redis.call('SET', key, payload) end
  if ttl > 0 and is_final then leave_trace(id, ttl, ttl) end
  redis.call('PUBLISH', key, payload)
  stored_now[id], has_no_result[id] = true, nil
  local aliases = is_final and has_aliases() and redis.call('HGET', ALIASES, id)
  if aliases then
    redis.call('HDEL', ALIASES, id)
    for _, alias in ipairs(cjson.decode(aliases)) do store_result(alias, payload) end
  end
end

local function start_expiry(ids, seconds, ttl)
  local digests = {}
  for i, id in ipairs(ids) do
    if redis.call('EXPIRE', result_key(id), in_digits(seconds)) == 1 then leave_trace(id, seconds, ttl) end
    digests[i] = digest_key(id)
  end
  if call_for_all('EXISTS', nil, digests) == 0 then return end
  for _, key in ipairs(digests) do redis.call('EXPIRE', key, seconds) end
end

-- Starts the expiry of some results of the groups that have ended. Heartbeats do the rest of a large one.
local function release_results()
  local left = MOST_RELEASED
  while left > 0 do
    local first = redis.call('ZRANGE', ENDED_GROUPS, 0, 0, 'WITHSCORES')
    if not first[1] then return false end
    local group, ttl = first[1], result_ttl()
    -- More of its jobs may have arrived meanwhile.
    local ids = counted(GROUPS, group) == 0 and redis.call('LPOP', members_key(group), left) or {}
    local seconds = math.max(ttl - math.floor((now_ms() - first[2]) / 1000), 1)
    if ttl > 0 then start_expiry(ids, seconds, ttl) end
    if #ids < left then redis.call('ZREM', ENDED_GROUPS, group) end
    if ids[1] and ttl > 0 then redis.call('EXPIRE', chord_key(group, ''), seconds) end
    left = left - #ids - 1
  end
  return true
end

local function close_groups()
  local has_ended = false
  for group, ids in pairs(ended_in) do
    call_for_all('RPUSH', members_key(group), ids)
    if counted(GROUPS, group) <= 0 then
      redis.call('ZADD', ENDED_GROUPS, now_ms(), group)
      has_ended = true
    elseif ids[1] then
      redis.call('PERSIST', chord_key(group, ''))
    end
  end
  ended_in = {}
  if has_ended then release_results() end
end

-- Takes an ended job out of its groups, and returns whether its result now waits for the rest of its group.
local function leave_groups(id, groups)
  for _, group in ipairs(groups) do
    count(GROUPS, group, -1)
    ended_in[group] = ended_in[group] or {}
  end
  finally(close_groups)
  if not (keeping().by_group and result_ttl() > 0) then return false end
  table.insert(ended_in[groups[1]], id)
  held_results[id] = true
  if stored_now[id] then redis.call('PERSIST', result_key(id)) end
  return true
end
