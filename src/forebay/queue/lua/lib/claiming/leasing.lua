-- Handing a candidate out: a lease for a job, a grant for an ask, and a permit for either if it needs a server.

-- A job that found no worker, or a pause, has not gone straight through.
local LONGEST_BYPASS_MS = 1000

-- What this claim has handed out. `suspect` is the token in the worker's one suspect slot.
local handed = {leases = {}, bytes = 0, suspect = call.suspect_slot}
local new_leases, new_permits, to_tell = {}, {}, {}

-- Notes where a request's prefixes now are, and moves the one that it shares out of its permit's own units.
local function share_prefix(permit, candidate)
  local follower = candidate.head.follower and size_of(candidate.subqueue, candidate.head.follower)
  -- The first of a batch's rows with a prefix finds it at no server, and only the next row shows that it is shared.
  local prefix = policy().sizer == 'tokens'
    and shared_prefix(candidate.prefixes, permit.server, follower and follower[6])
  if prefix then
    permit.prefix, permit.prefix_units = prefix, tokens_in(prefix)
    permit.units = math.max(permit.units - permit.prefix_units, 1)
  end
  note_prefixes(candidate.prefixes, permit.server)
end

local function give_permit(owner, name, candidate)
  local subqueue, head, server = candidate.subqueue, candidate.head, candidate.server
  local stock = counted(STOCK, server.name) + candidate.sequences
  local permit = {server = server.name, lane = subqueue.lane, tenant = head.tenant, pool = subqueue.pool,
    label = subqueue.label, depth = head.place.depth, units = candidate.units, cost = candidate.cost,
    tokens = head.size and head.size[1] or nil, finish = head.account.clock, stock = stock,
    round = server.state.round or 0, batch = head.batch and head.place.batch or nil}
  if subqueue.is_suspect then permit.is_suspect = true end
  if head.is_a_tasks then permit.is_a_tasks = true end
  if candidate.has_rival then permit.had_rival = true end
  if candidate.is_guarded then permit.is_guarded = true end
  if candidate.sequences > 1 then permit.sequences = candidate.sequences end
  if candidate.line then permit.lines, permit.line = head.lines.key, candidate.line end
  if candidate.prefixes then share_prefix(permit, candidate) end
  if subqueue.lane == 'critical' then note_urgent(server, stock - server.upper) end
  count_permit(permit, 1)
  server.load = (stock + 1) / server.weight
  new_permits[owner] = new_permits[owner] or {}
  append(new_permits[owner], name, cmsgpack.pack(permit))
end

local function is_bypass(subqueue, since)
  return subqueue.servers and subqueue.may_bypass and now_ms() - since < LONGEST_BYPASS_MS and 1 or 0
end

local function grant(candidate)
  local head = candidate.head
  redis.call('HDEL', asks_key(head.owner), head.permit)
  give_permit(head.owner, head.permit, candidate)
  redis.call('RPUSH', grants_key(head.owner), head.permit, candidate.server.name, now_ms() - head.since,
    is_bypass(candidate.subqueue, head.since))
  to_tell[head.owner] = head.owner ~= call.worker or nil
end

local function lease(candidate)
  local subqueue, id, place = candidate.subqueue, candidate.head.member, candidate.head.place
  local job, token = job_of(id), string.format('%d.%d', call.step, #handed.leases + 1)
  if (job and job.lane or place.lane) == 'sheddable' then spare_from_eviction(id, place.tenant) end
  -- Only a Redis that evicts keys, or a hand that deletes them, leaves an id without its job.
  if not job then
    local batch = leave_batch(id, place.batch)
    if batch then end_row(batch, id, 'evicted') end
    put_job(id, false)
    count_in_flow(place.lane, place.tenant, 0, -1)
    return count_in_backlog(place.queue, -1)
  end
  if place.lane ~= 'critical' then take_room_for_result(place.need) end
  if candidate.server then give_permit(call.worker, token, candidate) end
  if subqueue.cap == 'tasks:' then count(IN_FLIGHT, 'tasks:' .. place.tenant, 1) end
  if subqueue.is_suspect then handed.suspect = token end
  append(new_leases, id, token)
  handed.bytes = handed.bytes + job.bytes
  handed.leases[#handed.leases + 1] = {id, token, place.own, candidate.server and candidate.server.name or '',
    job.attempts or 0, job.deaths or 0, now_ms() - job.since, is_bypass(subqueue, job.since), job.sequence, ''}
end

local function write_handed()
  call_for_all('HSET', leases_key(call.worker), new_leases)
  for owner, permits in pairs(new_permits) do call_for_all('HSET', permits_key(owner), permits) end
  for owner in pairs(to_tell) do redis.call('PUBLISH', WAKE, '+' .. owner) end
end

-- Returns the new leases, each with its job's message last.
local function leases_with_messages()
  local ids = {}
  for i, each in ipairs(handed.leases) do ids[i] = each[1] end
  for i, message in ipairs(messages_of(ids)) do handed.leases[i][#handed.leases[i]] = message end
  return handed.leases
end
