-- tenant: changes one tenant's terms if `call.changes` says how, with false to unset one.
-- Returns, for that tenant or else for all that have terms or jobs: its name, what has been set for it as JSON,
-- its weight in the settings, its unfinished jobs, and its requests and tasks in flight.

if call.changes then
  allow_oom()
  local terms = cjson.decode(redis.call('HGET', TENANTS, call.tenant) or '{}')
  for name, value in pairs(call.changes) do terms[name] = value or nil end
  if next(terms) then
    redis.call('HSET', TENANTS, call.tenant, cjson.encode(terms))
  else
    redis.call('HDEL', TENANTS, call.tenant)
  end
  -- The next claim then scales its lead in virtual time to the new weight.
  for _, queue in ipairs(call.changes.weight == nil and {} or {'', unpack(redis.call('HKEYS', BACKLOG))}) do
    for _, lane in ipairs(LANES) do
      for _, need in ipairs(redis.call('ZRANGE', needs_key(queue, lane), 0, -1)) do
        redis.call('ZADD', tenants_key(group_of(queue, lane, need)), 'XX', JUST_JOINED, call.tenant)
      end
    end
  end
  rank_for_eviction(call.tenant)
  unpark(call.tenant)
  wake_workers()
end

local MOST_LISTED = 1000
local names = call.tenant and {[call.tenant] = true} or {}
for _, key in ipairs(call.tenant and {} or {TENANTS, WEIGHTS, FLOWS}) do
  for _, field in ipairs(redis.call('HRANDFIELD', key, MOST_LISTED)) do
    if field ~= '*' then names[string.match(field, '[^:]*$')] = true end
  end
end

local tenants = {}
for name in pairs(names) do
  local backlog = 0
  for _, lane in ipairs(LANES) do backlog = backlog + counted(FLOWS, lane .. ':' .. name) end
  tenants[#tenants + 1] = {name, redis.call('HGET', TENANTS, name) or '{}', redis.call('HGET', WEIGHTS, name) or '1',
    backlog, counted(IN_FLIGHT, 'requests:' .. name), counted(IN_FLIGHT, 'tasks:' .. name)}
end
return tenants
