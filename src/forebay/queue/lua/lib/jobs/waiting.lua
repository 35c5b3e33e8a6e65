-- Waiting jobs: the lines, the delayed jobs, and the tallies that Flower reads.

local tally_changes = {}

local JUST_JOINED = -1

-- 'KIND:NAME', by which the metrics go.
local subject_of = memoize(function(need)
  return string.match((string.gsub(need, '^suspect:', '')), '^[^:]*:[^:]*')
end)

-- Counts members of a line. `is_held` says that its batch is held.
local function count_waiting(place, by, is_held)
  count(DEPTHS, place.lane .. ':' .. subject_of(place.need), by)
  count(WAITING, place.group .. ':' .. place.tenant, by)
  if is_held then count(HELD, place.group .. ':' .. place.tenant, by) end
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

-- A line whose virtual time is under this goes ahead for its deadline, and is charged nothing.
local URGENT = -2 ^ 46
local open_lines = {}

-- Returns the virtual time of a line that joins a tenant's others. It is just after that of the next one.
local function entry_among(lines, batch)
  if batch and batch.due then return 4 * URGENT + batch.due end
  return (redis.call('ZRANGE', lines, URGENT, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2] or 0) + 0.001
end

-- Gives a line its turns.
local function open_line(group, tenant, batch_id, sequence)
  local lines, batch = lines_key(group, tenant), batch_of(batch_id)
  if open_lines[lines .. ':' .. batch_id] then return end
  open_lines[lines .. ':' .. batch_id] = true
  -- Only a worker knows which pool the need belongs to, so the next claim gives the tenant its virtual time.
  local is_only = redis.call('ZADD', tenants_key(group), 'NX', JUST_JOINED, tenant) == 1
  if is_only then redis.call('ZADD', SUBQUEUES, 'NX', sequence or next_sequence(), group) end
  if is_only or not redis.call('ZSCORE', lines, batch_id) then
    redis.call('ZADD', lines, is_only and not batch and 0 or entry_among(lines, batch), batch_id)
  end
end

local function close_line(group, tenant, batch_id)
  local lines = lines_key(group, tenant)
  open_lines[lines .. ':' .. batch_id] = nil
  if redis.call('ZREM', lines, batch_id) == 0 or redis.call('EXISTS', lines) == 1 then return end
  redis.call('ZREM', tenants_key(group), tenant)
  redis.call('SREM', parked_key(tenant), group)
  if redis.call('EXISTS', tenants_key(group)) == 0 then redis.call('ZREM', SUBQUEUES, group) end
end

-- A "place" says in which line a job or an ask waits: its queue, lane, need, tenant and batch, which is '' for none.
local function place_at(queue, lane, need, tenant, batch_id)
  local group = group_of(queue, lane, need)
  return {queue = queue, lane = lane, need = need, tenant = tenant, batch = batch_id or '', group = group,
    line = line_key(group, tenant, batch_id or '')}
end

-- Returns a job's place, which also has its sequence and expiry, or nil if there is no such job.
local function place_of(id)
  local job = redis.call('HMGET', job_key(id), 'queue', 'lane', 'need', 'tenant', 'batch', 'sequence', 'expires')
  if not job[1] then return nil end
  local batch = batch_of(job[5])
  local place = place_at(job[1], batch and batch.is_moved and batch.lane or job[2], job[3], job[4], job[5])
  place.own_lane, place.sequence, place.expires = job[2], job[6], job[7]
  return place
end

local function count_in_line(member, place, by)
  local batch = by ~= 0 and place.queue ~= '' and batch_of(place.batch)
  count_waiting(place, by, batch and batch.is_held)
  if place.queue ~= '' then add(tally_changes, place.queue, by) end
  if not batch then return end
  batch.queued = batch.queued + by
  set_member(started_key(batch.id), member, by < 0)
end

local function join_line(member, place, sequence)
  local batch = batch_of(place.batch)
  count_in_line(member, place, redis.call('ZADD', place.line, sequence, member))
  if batch then batch['line:' .. place.group] = 1 end
  if not (batch and batch.is_held and place.queue ~= '') then
    open_line(place.group, place.tenant, place.batch, math.abs(sequence))
  end
end

-- Takes a member out of its line, and returns whether it was there. `has_more` saves a look at what is left.
local function leave_line(member, place, has_more)
  if redis.call('ZREM', place.line, member) == 0 then return false end
  count_in_line(member, place, -1)
  if has_more or redis.call('EXISTS', place.line) == 1 then return true end
  if batch_of(place.batch) then batch_of(place.batch)['line:' .. place.group] = nil end
  close_line(place.group, place.tenant, place.batch)
  return true
end

-- Lets a tenant that was at its cap take turns again, as if it had been idle.
local function unpark(tenant)
  for _, group in ipairs(redis.call('SMEMBERS', parked_key(tenant))) do
    redis.call('ZADD', tenants_key(group), 'XX', JUST_JOINED, tenant)
    redis.call('SREM', parked_key(tenant), group)
    has_free_stock = true
  end
end

local function make_waiting(id, place, sequence, delay_ms)
  local batch = batch_of(place.batch)
  if delay_ms <= 0 then
    join_line(id, place, sequence)
  elseif redis.call('ZADD', DELAYED, now_ms() + delay_ms, id) == 1 and batch then
    batch.delayed = batch.delayed + 1
    set_member(started_key(batch.id), id, true)
  end
  if place.lane == 'sheddable' and (place.own_lane or place.lane) == 'sheddable' and not is_follow_up(place.need) then
    make_evictable(id, place.tenant, sequence)
  end
  has_new_job = true
  must_wake = must_wake or place.lane == 'critical'
end

-- Returns a job to the queue. It keeps its sequence, and so goes to the front of its line.
local function put_back(id, delay_ms)
  local place = place_of(id)
  if not place then return end
  if place.expires then redis.call('ZADD', EXPIRING, place.expires, id) end
  make_waiting(id, place, place.sequence, delay_ms)
end

-- Returns a job to the queue that was leased and has not ended.
local function put_back_after_run(id, delay_ms)
  if redis.call('EXISTS', job_key(id)) == 1 then redis.call('HSET', job_key(id), 'has_run', 1) end
  put_back(id, delay_ms)
end

-- Takes a job out of its line, or of the delayed ones. Says whether it was in either.
local function stop_waiting(id)
  local place, was_delayed = place_of(id), redis.call('ZREM', DELAYED, id) == 1
  local batch = was_delayed and place and batch_of(place.batch)
  if batch then batch.delayed = batch.delayed - 1 end
  return was_delayed or (place ~= nil and leave_line(id, place))
end
