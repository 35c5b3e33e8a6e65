-- Lines, and the indexes by which a claim finds them. A line is "open" while it has members and its batch is not held.

local JUST_JOINED = -1
-- A line whose virtual time is under this goes ahead for its deadline, and is charged nothing.
local URGENT = -2 ^ 46

-- 'KIND:NAME', by which the metrics go.
local subject_of = memoize(function(need)
  return string.match((string.gsub(need, '^suspect:', '')), '^[^:]*:[^:]*')
end)

local places = {}

-- A "place" says in which line a job or an ask waits: its queue, lane, need, tenant and batch, which is '' for none.
local function place_at(queue, lane, need, tenant, batch_id)
  local group = group_of(queue, lane, need)
  local line = line_key(group, tenant, batch_id or '')
  places[line] = places[line] or {queue = queue, lane = lane, need = need, tenant = tenant, batch = batch_id or '',
    group = group, line = line, depth = lane .. ':' .. subject_of(need), own = group .. ':' .. tenant}
  return places[line]
end

local function place_in_group(group, tenant, batch_id)
  local queue, lane, need = parts_of(group)
  return place_at(queue, lane, need, tenant, batch_id)
end

-- Returns the place of a line that is named so among a tenant's lines in a subqueue.
local function place_named(group, tenant, name)
  local queue, lane, need = parts_of(group)
  if string.find(need, '^shared:') then name, need = string.match(name, '^(.*) (%S*)$') end
  return place_at(queue, lane, need, tenant, name)
end

local function name_in(group, place) return group == place.group and place.batch or place.batch .. ' ' .. place.need end

-- Returns the subqueue in which an open line has its turns.
local function subqueue_of(place) return redis.call('HGET', SHARED_LINES, place.line) or place.group end

-- Returns the virtual time of a line that joins a tenant's others. It is just after that of the next one.
local function entry_among(lines, batch)
  if batch and batch.due then return 4 * URGENT + batch.due end
  return (redis.call('ZRANGE', lines, URGENT, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2] or 0) + 0.001
end

-- Gives a closed line its turns, in its own subqueue or in a shared `group`.
local function open_line(place, sequence, group)
  group = group or place.group
  local lines, batch = lines_key(group, place.tenant), batch_of(place.batch)
  -- Only a worker knows which pool the need belongs to, so the next claim gives the tenant its virtual time.
  local is_only = redis.call('ZADD', tenants_key(group), 'NX', JUST_JOINED, place.tenant) == 1
  if is_only then redis.call('ZADD', subqueues_key(place.queue), 'NX', sequence or next_sequence(), group) end
  redis.call('ZADD', lines, is_only and not batch and 0 or entry_among(lines, batch), name_in(group, place))
  if group ~= place.group then redis.call('HSET', SHARED_LINES, place.line, group) end
end

local function close_line(place, group)
  group = group or subqueue_of(place)
  local lines = lines_key(group, place.tenant)
  if group ~= place.group then redis.call('HDEL', SHARED_LINES, place.line) end
  if redis.call('ZREM', lines, name_in(group, place)) == 0 or redis.call('EXISTS', lines) == 1 then return end
  redis.call('ZREM', tenants_key(group), place.tenant)
  redis.call('SREM', parked_key(place.tenant), group)
  if redis.call('EXISTS', tenants_key(group)) == 0 then redis.call('ZREM', subqueues_key(place.queue), group) end
end

-- Lets a tenant that was at its cap take turns again, as if it had been idle.
local function unpark(tenant)
  for _, group in ipairs(redis.call('SMEMBERS', parked_key(tenant))) do
    redis.call('ZADD', tenants_key(group), 'XX', JUST_JOINED, tenant)
    redis.call('SREM', parked_key(tenant), group)
    must_wake = true
  end
end
