-- claim: waiting -> leased, and asked -> granted. Returns nil when the worker has to join again.
--
-- `call.rules` says how this worker can meet each need: with a permit for one of some servers, true (with none),
-- or false (not now). Any worker grants any worker's asks, so that all wait in one order.
-- A suspect also needs the worker's one seat, which `call.seat` says is taken, and a server with no other suspect.
-- uses: settling memory accounts usage stock workers room offers turns

local MOST_PROMOTED = 1000
local MOST_BYTES = 64 * 2 ^ 20
-- A job that found no worker, or a pause, has not gone straight through.
local LONGEST_BYPASS_MS = 1000
local ASKING_MS = 60000
local HOLDING_MS = 3000

go_on_when_full()
if not take_step() then return nil end
local worker, now, seat, slots = call.worker, now_ms(), call.seat, call.slots

expire_jobs()
for _, id in ipairs(redis.call('ZRANGE', DELAYED, '-inf', now, 'BYSCORE', 'LIMIT', 0, MOST_PROMOTED)) do
  redis.call('ZREM', DELAYED, id)
  put_back(id, 0)
end

if call.asks[1] and string.find(worker, '^gateway%-') then redis.call('SET', ASKING, 1, 'PX', ASKING_MS) end
for _, ask in ipairs(call.asks) do
  redis.call('HSET', asks_key(worker), ask.permit,
    cjson.encode({ask.lane, ask.need, ask.tenant, ask.size, now, ask.is_a_tasks}))
  join_line(worker .. '/' .. ask.permit, '', ask.lane, ask.need, ask.tenant, next_sequence())
end

local leased, bytes, to_tell = {}, 0, {}
local new_leases, new_permits, taken = {}, {}, nil

local is_short_of_memory = false

local function has_slot(offer, is_guarded)
  if offer.queue == '' or offer.is_foreign then return true end
  local is_critical = offer.lane == 'critical'
  local most = is_critical and slots.critical or is_guarded and slots.guarded
    or string.find(offer.need, '^task:') and slots.tasks or slots.free
  local most_bytes = math.min(is_critical and slots.critical_bytes or slots.bytes, MOST_BYTES)
  if #leased >= most or bytes >= most_bytes or (offer.is_suspect and seat) then return false end
  if is_critical or is_follow_up(offer.need) or has_room_for_result(offer.need, #leased) then return true end
  local head = head_of(offer)
  if head and has_room_to_run_again(head.member, offer.need, #leased) then return true end
  is_short_of_memory = true
  return false
end

local function give_permit(owner, name, bid)
  local offer, head, server = bid.offer, bid.head, bid.server
  local permit = {server = server.name, lane = offer.lane, tenant = head.tenant, pool = offer.pool, label = offer.label,
    subject = subject_of(offer.need), units = bid.units, cost = bid.cost, tokens = head.size and head.size[1] or nil,
    is_suspect = offer.is_suspect or nil, is_a_tasks = head.is_a_tasks or nil, had_rival = bid.has_rival or nil,
    finish = head.account.clock, is_guarded = bid.is_guarded, stock = counted(STOCK, server.name) + bid.sequences,
    round = server.state.round or 0, sequences = bid.sequences > 1 and bid.sequences or nil}
  count_permit(permit, 1)
  new_permits[owner] = new_permits[owner] or {}
  append(new_permits[owner], name, cjson.encode(permit))
end

local function is_bypass(offer, since)
  return offer.servers and offer.may_bypass and now - since < LONGEST_BYPASS_MS and 1 or 0
end

local function grant(bid)
  local head = bid.head
  redis.call('HDEL', asks_key(head.owner), head.permit)
  give_permit(head.owner, head.permit, bid)
  redis.call('RPUSH', grants_key(head.owner), head.permit, bid.server.name, now - head.since,
    is_bypass(bid.offer, head.since))
  to_tell[head.owner] = head.owner ~= worker or nil
end

local function lease(bid)
  local offer, id, tenant = bid.offer, bid.head.member, bid.head.tenant
  if offer.lane == 'sheddable' then spare_from_eviction(id, tenant) end
  local job = redis.call('HMGET', job_key(id), 'message', 'attempts', 'since', 'deaths', 'sequence')
  -- Only a Redis that evicts keys, or a hand that deletes them, leaves an id without its job.
  if not job[1] then
    count_in_flow(offer.lane, tenant, 0, -1)
    return count(BACKLOG, offer.queue, -1)
  end
  local token = string.format('%d.%d', call.step, #leased + 1)
  bytes = bytes + #job[1]
  if offer.lane ~= 'critical' then take_room_for_result(offer.need) end
  append(new_leases, id, token)
  if bid.server then give_permit(worker, token, bid) end
  if is_capped_task(offer.need) then count(IN_FLIGHT, 'tasks:' .. tenant, 1) end
  if offer.is_suspect then seat = token end
  leased[#leased + 1] = {id, token, offer.queue, offer.lane, tenant, offer.need, bid.server and bid.server.name or '',
    job[2] or 0, job[4] or 0, now - job[3], is_bypass(offer, job[3]), job[5], job[1]}
end

local function serve(contenders)
  allow_bypasses(contenders)
  local set_aside = {}
  while true do
    local bid, passed = next_bid(contenders, has_slot)
    if not bid then break end
    local offer = bid.offer
    if offer.is_foreign or (offer.servers and not bid.server) then
      -- It is its turn, but it is another worker's to take, or too large as yet. Others must not use the room up.
      local server = bid.server or bid.server_to_drain
      server.kept_for = offer.lane
      if bid.server then
        must_wake, offer.is_done = true, true
      else
        -- While that server drains, other tenants go on at the rest.
        server.state.is_closed, offer.head = 1, nil
        set_aside[#set_aside + 1] = bid
        redis.call('ZADD', tenants_key(offer.group), 'inf', bid.head.tenant)
      end
    else
      taken = offer.queue ~= '' and bid.head.member
      take_turn(bid, passed)
      if offer.queue == '' then grant(bid) else lease(bid) end
    end
  end
  for _, bid in ipairs(set_aside) do
    redis.call('ZADD', tenants_key(bid.offer.group), bid.head.clock, bid.head.tenant)
  end
end

-- Notes what is left and why. Returns 1 if any of it waits only for stock, or for its tenant's cap.
local function note_the_rest(contenders)
  local starved, wants = 0, {}
  for _, contender in ipairs(contenders) do
    for _, offer in ipairs(contender.offers) do
      if offer.has_had_turn then
        redis.call('ZADD', needs_key(offer.queue, offer.lane), 'XX', offer.turn, offer.need)
      end
      local front = not offer.is_foreign and redis.call('ZRANGE', tenants_key(offer.group), 0, 0, 'WITHSCORES')[2]
      if front and has_slot(offer) then starved = 1 end
      if front and front ~= 'inf' and offer.servers then
        contender.state.held_at = next_sequence()
        note_waiting(offer, has_slot(offer) and math.max(slots.free - #leased, 0))
        if offer.queue ~= '' and not offer.is_suspect and has_slot(offer) then
          wants[offer.queue] = wants[offer.queue] or {}
          wants[offer.queue][offer.need] = call.rules[offer.need]
        end
      end
    end
  end
  -- Only a claim that does not see this worker's queues needs telling.
  if next(wants) and (redis.call('HLEN', BACKLOG) > 1 or redis.call('EXISTS', ASKING) == 1) then
    redis.call('HSET', WANTS, worker, cjson.encode({at = now, queues = wants}))
  elseif redis.call('HDEL', WANTS, worker) == 1 then
    -- Another worker may have left room for this one.
    has_free_stock = true
  end
  return starved
end

local contenders, needs, stranded, urgent = read_offers()
local has_unknown_need = false
for _, need in ipairs(needs) do has_unknown_need = has_unknown_need or call.rules[need] == nil end
-- A need without a rule might be the most urgent of all, so nothing goes until the worker has one.
if has_unknown_need then contenders = {} end
-- The jobs that have left their lines must be under a lease even if this fails, or nothing would bring them back.
local is_served, failure = pcall(serve, contenders)
call_for_all('HSET', leases_key(worker), new_leases)
for owner, permits in pairs(new_permits) do call_for_all('HSET', permits_key(owner), permits) end
if not is_served then
  if taken and not set_of(new_leases)[taken] then put_back(taken, 0) end
  error(failure, 0)
end
local starved = note_the_rest(contenders)
if is_short_of_memory then redis.call('SET', HOLDING, 1, 'PX', HOLDING_MS) end

if seat then redis.call('HSET', SEATS, worker, seat) else redis.call('HDEL', SEATS, worker) end
for owner in pairs(to_tell) do redis.call('PUBLISH', WAKE, '+' .. owner) end
wake_workers(worker)
if #leased < slots.free then redis.call('SET', HUNGRY, 1) end
if starved == 1 then redis.call('SET', STARVED, 1) end

local function collect(key)
  local entries = redis.call('LRANGE', key, 0, -1)
  if entries[1] then redis.call('DEL', key) end
  return entries
end

local next_due = bytes >= MOST_BYTES and now or math.huge
for _, key in ipairs({DELAYED, EXPIRING}) do
  next_due = math.min(next_due, tonumber(redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]) or math.huge)
end
return {leased, collect(grants_key(worker)), collect(stops_key(worker)), has_unknown_need and needs or {},
  next_due < math.huge and math.max(next_due - now, 0) or -1, starved, stranded, urgent, is_short_of_memory and 1 or 0}
