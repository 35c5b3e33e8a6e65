-- tenant: changes one tenant's terms if `call.changes` says how, with false to unset one.
-- Returns, for that tenant or else for all that have terms or jobs: its name, what has been set for it as JSON,
-- its weight in the settings, its unfinished jobs and rows, and its requests and tasks in flight.
-- uses: reading

if call.changes then
  allow_oom()
  local terms = cjson.decode(redis.call('HGET', TENANTS, call.tenant) or '{}')
  for name, value in pairs(call.changes) do terms[name] = value or nil end
  terms.paused_at = terms.is_paused and (terms.paused_at or math.floor(now_ms() / 1000)) or nil
  if next(terms) then
    redis.call('HSET', TENANTS, call.tenant, cjson.encode(terms))
  else
    redis.call('HDEL', TENANTS, call.tenant)
  end
  -- The next claim then scales its lead in virtual time to the new weight.
  for _, group in ipairs(call.changes.weight == nil and {} or all_subqueues()) do
    redis.call('ZADD', tenants_key(group), 'XX', JUST_JOINED, call.tenant)
  end
  for _, batch in ipairs(call.changes.is_paused == nil and {} or open_batches_of(call.tenant)) do review_hold(batch) end
  must_wake = true
  rank_for_eviction(call.tenant)
  unpark(call.tenant)
  wake_workers()
end

local MOST_LISTED = 1000
local names = call.tenant and {[call.tenant] = true} or {}
for _, key in ipairs(call.tenant and {} or {TENANTS, WEIGHTS}) do
  for _, name in ipairs(redis.call('HRANDFIELD', key, MOST_LISTED)) do names[name] = true end
end
local flows = call.tenant and {} or select(2, counts_in(FLOWS))
for i = 1, math.min(#flows, 2 * MOST_LISTED), 2 do names[string.match(flows[i], '[^:]*$')] = true end

local unsent = {}
each_unsent(function(place, rows)
  add(unsent, place.tenant, rows)
  names[place.tenant] = names[place.tenant] or not call.tenant or nil
end)

local tenants = {}
for name in pairs(names) do
  local backlog = unsent[name] or 0
  for _, lane in ipairs(LANES) do backlog = backlog + counted(FLOWS, lane .. ':' .. name) end
  tenants[#tenants + 1] = {name, redis.call('HGET', TENANTS, name) or '{}', redis.call('HGET', WEIGHTS, name) or '1',
    backlog, counted(IN_FLIGHT, 'requests:' .. name), counted(IN_FLIGHT, 'tasks:' .. name)}
end
return tenants
