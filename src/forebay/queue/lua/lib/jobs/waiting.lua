-- Waiting jobs: each tenant's line, the delayed jobs, and the tallies that Flower reads.

local tally_changes = {}

local JUST_JOINED = -1

-- 'KIND:NAME', by which the metrics go.
local subject_of = memoize(function(need)
  return string.match((string.gsub(need, '^suspect:', '')), '^[^:]*:[^:]*')
end)

local function tally(queue, lane, need, by)
  count(DEPTHS, lane .. ':' .. subject_of(need), by)
  if queue ~= '' then tally_changes[queue] = (tally_changes[queue] or 0) + by end
end

local function update_tallies()
  for queue, change in pairs(tally_changes) do
    if change < 0 then redis.call('LTRIM', tally_key(queue), -change, -1) end
    while change > 0 do
      local entries = {}
      for i = 1, math.min(change, 1000) do entries[i] = '' end
      redis.call('RPUSH', tally_key(queue), unpack(entries))
      change = change - #entries
    end
  end
end

local function join_line(member, queue, lane, need, tenant, sequence)
  local group = group_of(queue, lane, need)
  tally(queue, lane, need, redis.call('ZADD', line_key(group, tenant), sequence, member))
  -- Only a worker knows which pool the need belongs to, so the next claim gives the tenant its virtual time.
  if redis.call('ZADD', tenants_key(group), 'NX', JUST_JOINED, tenant) == 1 then
    redis.call('ZADD', needs_key(queue, lane), 'NX', sequence, need)
  end
end

local function leave_line(member, queue, lane, need, tenant)
  local group = group_of(queue, lane, need)
  local line = line_key(group, tenant)
  tally(queue, lane, need, -redis.call('ZREM', line, member))
  if redis.call('EXISTS', line) == 1 then return end
  redis.call('ZREM', tenants_key(group), tenant)
  redis.call('SREM', parked_key(tenant), group)
  if redis.call('EXISTS', tenants_key(group)) == 0 then redis.call('ZREM', needs_key(queue, lane), need) end
end

-- Lets a tenant that was at its cap take turns again, as if it had been idle.
local function unpark(tenant)
  for _, group in ipairs(redis.call('SMEMBERS', parked_key(tenant))) do
    redis.call('ZADD', tenants_key(group), 'XX', JUST_JOINED, tenant)
    redis.call('SREM', parked_key(tenant), group)
    has_free_stock = true
  end
end

local function make_waiting(id, queue, lane, need, tenant, sequence, delay_ms)
  if delay_ms > 0 then
    redis.call('ZADD', DELAYED, now_ms() + delay_ms, id)
  else
    join_line(id, queue, lane, need, tenant, sequence)
  end
  if lane == 'sheddable' and not is_follow_up(need) then make_evictable(id, tenant, sequence) end
  has_new_job = true
  must_wake = must_wake or lane == 'critical'
end

-- Returns a job to the queue. It keeps its sequence, and so goes to the front of its line.
local function put_back(id, delay_ms)
  local job = redis.call('HMGET', job_key(id), 'queue', 'lane', 'need', 'tenant', 'sequence', 'expires')
  if job[6] then redis.call('ZADD', EXPIRING, job[6], id) end
  if job[1] then make_waiting(id, job[1], job[2], job[3], job[4], job[5], delay_ms) end
end

-- Returns a job to the queue that was leased and has not ended.
local function put_back_after_run(id, delay_ms)
  if redis.call('EXISTS', job_key(id)) == 1 then redis.call('HSET', job_key(id), 'has_run', 1) end
  put_back(id, delay_ms)
end

-- Takes a job out of its line, or of the delayed ones. Says whether it was in either.
local function stop_waiting(id)
  if redis.call('ZREM', DELAYED, id) == 1 then return true end
  local job = redis.call('HMGET', job_key(id), 'queue', 'lane', 'need', 'tenant')
  if not (job[1] and redis.call('ZSCORE', line_key(group_of(job[1], job[2], job[3]), job[4]), id)) then return false end
  leave_line(id, unpack(job))
  return true
end
