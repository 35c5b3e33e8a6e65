-- The moves that several scripts make. Loaded after keys.lua and ahead of each script.
--
-- ARGV[1] is the call as JSON. Messages and results follow it, and the call names them by index,
-- so that Redis never parses them.

local call = cjson.decode(ARGV[1])

local clock
local function now_ms()
  clock = clock or redis.call('TIME')
  return clock[1] * 1000 + math.floor(clock[2] / 1000)
end

local function count(key, field, by)
  if redis.call('HINCRBY', key, field, by) <= 0 then redis.call('HDEL', key, field) end
end

local function set_of(list)
  local set = {}
  for _, item in ipairs(list) do set[item] = true end
  return set
end

-- Waking. Flags keep a busy system quiet: nothing is published while no worker is waiting for it.

local has_new_job, has_critical_job, has_free_stock = false, false, false

local function wake_workers(sender)
  local wake = has_critical_job
  if has_new_job and redis.call('DEL', HUNGRY) == 1 then wake = true end
  if has_free_stock and redis.call('DEL', STARVED) == 1 then wake = true end
  if wake then redis.call('PUBLISH', WAKE, sender and '-' .. sender or '*') end
end

-- Lines

local tally_changes = {}

local function tally(queue, by)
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
  tally(queue, redis.call('ZADD', line_key(group, tenant), sequence, member))
  local tenants = tenants_key(group)
  if redis.call('ZSCORE', tenants, tenant) then return end
  -- A tenant that was idle starts one turn behind the leader: it has banked no credit,
  -- and a stream of newcomers cannot keep the leader from ever being served.
  local leader = redis.call('ZRANGE', tenants, 0, 0, 'WITHSCORES')
  redis.call('ZADD', tenants, leader[2] and leader[2] + 1 or 0, tenant)
  if not leader[1] then redis.call('ZADD', needs_key(queue, lane), 'NX', sequence, need) end
end

local function leave_line(member, queue, lane, need, tenant)
  local group = group_of(queue, lane, need)
  local line = line_key(group, tenant)
  tally(queue, -redis.call('ZREM', line, member))
  if redis.call('EXISTS', line) == 1 then return end
  redis.call('ZREM', tenants_key(group), tenant)
  if redis.call('EXISTS', tenants_key(group)) == 0 then redis.call('ZREM', needs_key(queue, lane), need) end
end

local function make_waiting(id, queue, lane, need, tenant, sequence, delay_ms)
  if delay_ms > 0 then
    redis.call('ZADD', DELAYED, now_ms() + delay_ms, id)
  else
    join_line(id, queue, lane, need, tenant, sequence)
  end
  has_new_job = true
  has_critical_job = has_critical_job or lane == 'critical'
end

-- A job keeps its sequence, so it returns to the front of its line.
local function put_back(id, delay_ms)
  local job = redis.call('HMGET', job_key(id), 'queue', 'lane', 'need', 'tenant', 'sequence')
  if job[1] then make_waiting(id, job[1], job[2], job[3], job[4], job[5], delay_ms) end
end

-- Results. Celery writes `status` first, so the first bytes tell an outcome from a note of progress.

local FINAL = {SUCCESS = true, FAILURE = true, REVOKED = true}

local function has_outcome(id)
  return FINAL[string.match(redis.call('GETRANGE', result_key(id), 0, 23), '^{"status": ?"(%u+)"')] or false
end

-- An outcome, once stored, never changes.
local function store_result(id, payload, ttl)
  if has_outcome(id) then return end
  local key = result_key(id)
  if ttl > 0 then redis.call('SET', key, payload, 'EX', ttl) else redis.call('SET', key, payload) end
  redis.call('PUBLISH', key, payload)
end

-- Jobs

local function admit(job)
  local known = job.digest and redis.call('GET', digest_key(job.id))
  if known and known ~= job.digest then return 'conflict' end
  if known or redis.call('EXISTS', job_key(job.id)) == 1 or has_outcome(job.id) then return 'duplicate' end
  if job.digest then redis.call('SET', digest_key(job.id), job.digest) end
  local sequence = redis.call('INCR', SEQUENCE)
  redis.call('HSET', job_key(job.id), 'message', ARGV[job.message], 'queue', job.queue, 'lane', job.lane,
    'need', job.need, 'tenant', job.tenant, 'sequence', sequence, 'since', now_ms() + job.delay_ms)
  count(BACKLOG, job.queue, 1)
  make_waiting(job.id, job.queue, job.lane, job.need, job.tenant, sequence, job.delay_ms)
  return 'accepted'
end

-- A job's key is remembered for as long as its result.
local function remove_job(id, queue, ttl)
  redis.call('DEL', job_key(id))
  count(BACKLOG, queue, -1)
  if ttl > 0 then redis.call('EXPIRE', digest_key(id), ttl) end
end

-- Permits

-- Ends a permit, whether it is out or still asked for.
local function release(worker, permit)
  local server = redis.call('HGET', permits_key(worker), permit)
  if server then
    redis.call('HDEL', permits_key(worker), permit)
    count(STOCK, server, -1)
    has_free_stock = true
    return
  end
  local ask = redis.call('HGET', asks_key(worker), permit)
  if ask then
    redis.call('HDEL', asks_key(worker), permit)
    leave_line(worker .. '/' .. permit, '', unpack(cjson.decode(ask)))
  end
end

-- Workers

-- Returns to the queue all that `worker` holds, except the lease tokens and permits in `kept`.
local function take_back(worker, kept)
  local leases = redis.call('HGETALL', leases_key(worker))
  for i = 1, #leases, 2 do
    if not kept.leases[leases[i + 1]] then
      redis.call('HDEL', leases_key(worker), leases[i])
      put_back(leases[i], 0)
    end
  end
  for _, key in ipairs({permits_key(worker), asks_key(worker)}) do
    for _, permit in ipairs(redis.call('HKEYS', key)) do
      if not kept.permits[permit] then release(worker, permit) end
    end
  end
  redis.call('DEL', grants_key(worker))
end

local function remove_worker(worker)
  take_back(worker, {leases = {}, permits = {}})
  redis.call('ZREM', WORKERS, worker)
  redis.call('HDEL', STEPS, worker)
end

-- A worker numbers its calls. A gap means that its leases lapsed or that Redis lost writes,
-- and a repeat that a reply was lost; either way the worker has to join again.
local function take_step()
  if tonumber(redis.call('HGET', STEPS, call.worker)) ~= call.step - 1 then return false end
  redis.call('HSET', STEPS, call.worker, call.step)
  return true
end
