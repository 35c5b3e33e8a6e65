-- Waiting: the lines, the delayed jobs, and the tallies that Flower reads.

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
