-- claim: waiting -> leased, and asked -> granted. Returns nil when the worker has to join again.
--
-- Lanes go in order. Within a lane needs take turns, and within a need tenants go by virtual time.
-- `call.rules` says how this worker can meet each need: a list of servers (the job gets a permit for one),
-- true (no permit), or false (not now). Any worker grants any worker's asks, so that all wait in one order.
-- A suspect also needs the worker's one seat, which `call.seat` says is taken, and a server with no other suspect.
-- uses: workers

local MOST_PROMOTED = 1000
local MOST_BYTES = 64 * 2 ^ 20

go_on_when_full()
if not take_step() then return nil end
local worker, now = call.worker, now_ms()

local seat = call.seat
local queues = {''}
for _, queue in ipairs(call.queues) do
  if redis.call('SISMEMBER', PAUSED, queue) == 0 then queues[#queues + 1] = queue end
end

for _, id in ipairs(redis.call('ZRANGE', DELAYED, '-inf', now, 'BYSCORE', 'LIMIT', 0, MOST_PROMOTED)) do
  redis.call('ZREM', DELAYED, id)
  put_back(id, 0)
end

for _, ask in ipairs(call.asks) do
  redis.call('HSET', asks_key(worker), ask.permit, cjson.encode({ask.lane, ask.need, ask.tenant}))
  join_line(worker .. '/' .. ask.permit, '', ask.lane, ask.need, ask.tenant, redis.call('INCR', SEQUENCE))
end

-- What could run, lane by lane, longest unserved first.
local offers, needs, has_unknown_need, stranded = {}, {}, false, {}
for _, lane in ipairs(LANES) do
  local found = {}
  for _, queue in ipairs(queues) do
    local waiting = redis.call('ZRANGE', needs_key(queue, lane), 0, -1, 'WITHSCORES')
    for i = 1, #waiting, 2 do
      local need, prefixes = string.gsub(waiting[i], '^suspect:', '')
      local offer = {queue = queue, need = waiting[i], turn = tonumber(waiting[i + 1]), cap = call.cap}
      offer.is_suspect = prefixes == 1
      local rule = call.rules[need]
      if queue == '' then
        local cap, servers = string.match(need, '^permit:(%d+):(.*)$')
        offer.cap, rule = tonumber(cap), {}
        for server in string.gmatch(servers, '[^,]+') do
          if string.sub(server, 1, 1) == '*' then
            server = string.sub(server, 2)
            offer.preferred = server
          end
          rule[#rule + 1] = server
        end
      else
        needs[#needs + 1] = need
        if rule == nil then has_unknown_need = true elseif not rule then stranded[#stranded + 1] = need end
      end
      if rule then
        offer.servers = rule ~= true and rule
        found[#found + 1] = offer
      end
    end
  end
  table.sort(found, function(a, b) return a.turn < b.turn end)
  offers[lane] = found
end

local stock = {}

-- With the request that it is about to get, so that of two idle servers the heavier comes first.
local function load_of(server) return (stock[server] + 1) / (call.server_weights[server] or 1) end

-- The preferred server if it has room, and else the least loaded that has. A cap of 0 is no cap.
local function roomiest(offer)
  local best
  for _, server in ipairs(offer.servers) do
    stock[server] = stock[server] or tonumber(redis.call('HGET', STOCK, server)) or 0
    local has_room = (offer.cap == 0 or stock[server] < offer.cap)
      and not (offer.is_suspect and redis.call('SISMEMBER', WATCHED, server) == 1)
    if has_room and server == offer.preferred then return server end
    if has_room and (not best or load_of(server) < load_of(best)) then best = server end
  end
  return best
end

local function give_permit(owner, permit, server, offer)
  stock[server] = stock[server] + 1
  redis.call('HINCRBY', STOCK, server, 1)
  if offer.is_suspect then redis.call('SADD', WATCHED, server) end
  redis.call('HSET', permits_key(owner), permit, offer.is_suspect and '!' .. server or server)
end

-- Takes the next member, and says whether any is left.
local function take_turn(offer, lane)
  local group = group_of(offer.queue, lane, offer.need)
  local tenants = tenants_key(group)
  local tenant = redis.call('ZRANGE', tenants, 0, 0)[1]
  local line = line_key(group, tenant)
  local first = redis.call('ZRANGE', line, 0, 1)
  if first[2] then
    tally(offer.queue, -redis.call('ZREM', line, first[1]))
    redis.call('ZINCRBY', tenants, 1 / (call.weights[tenant] or 1), tenant)
    return first[1], tenant, true
  end
  leave_line(first[1], offer.queue, lane, offer.need, tenant)
  return first[1], tenant, redis.call('EXISTS', tenants) == 1
end

local leased, lease_count, bytes, to_tell, starved = {}, 0, 0, {}, 0

local function grant(ask, offer, server)
  local owner, permit = string.match(ask, '^(.*)/(.-)$')
  redis.call('HDEL', asks_key(owner), permit)
  give_permit(owner, permit, server, offer)
  redis.call('RPUSH', grants_key(owner), permit, server)
  to_tell[owner] = owner ~= worker or nil
end

local function lease(id, offer, lane, tenant, server)
  local job = redis.call('HMGET', job_key(id), 'message', 'attempts', 'since', 'deaths')
  -- Only a Redis that evicts keys, or a hand that deletes them, leaves an id without its job.
  if not job[1] then return count(BACKLOG, offer.queue, -1) end
  lease_count, bytes = lease_count + 1, bytes + #job[1]
  local token = call.step .. '.' .. lease_count
  redis.call('HSET', leases_key(worker), id, token)
  if server then give_permit(worker, token, server, offer) end
  if offer.is_suspect then seat = token end
  leased[lease_count] = {id, token, offer.queue, lane, tenant, offer.need, server or '', job[2] or 0, job[4] or 0,
    now - (job[3] or now), job[1]}
end

-- Gives the offer one turn if it can be met, and says whether it may get another.
local function serve(offer, lane)
  local is_job = offer.queue ~= ''
  if is_job and lease_count >= (lane == 'critical' and call.critical_slots or call.slots) then return false end
  if is_job and (bytes >= MOST_BYTES or (offer.is_suspect and seat)) then return false end
  local server = offer.servers and roomiest(offer)
  if offer.servers and not server then
    starved = 1
    return false
  end
  local member, tenant, has_more = take_turn(offer, lane)
  if is_job then lease(member, offer, lane, tenant, server) else grant(member, offer, server) end
  if has_more then redis.call('ZADD', needs_key(offer.queue, lane), redis.call('INCR', SEQUENCE), offer.need) end
  return has_more
end

-- A need without a rule might be the most urgent of all, so nothing goes until the worker has one.
if not has_unknown_need then
  for _, lane in ipairs(LANES) do
    local round = offers[lane]
    while #round > 0 do
      local next_round = {}
      for _, offer in ipairs(round) do
        if serve(offer, lane) then next_round[#next_round + 1] = offer end
      end
      round = next_round
    end
  end
end

if seat then redis.call('HSET', SEATS, worker, seat) else redis.call('HDEL', SEATS, worker) end
for owner in pairs(to_tell) do redis.call('PUBLISH', WAKE, '+' .. owner) end
wake_workers(worker)
if lease_count < call.slots then redis.call('SET', HUNGRY, 1) end
if starved == 1 then redis.call('SET', STARVED, 1) end

local function collect(key)
  local entries = redis.call('LRANGE', key, 0, -1)
  if entries[1] then redis.call('DEL', key) end
  return entries
end

local next_due = bytes >= MOST_BYTES and now or redis.call('ZRANGE', DELAYED, 0, 0, 'WITHSCORES')[2]
return {leased, collect(grants_key(worker)), collect(stops_key(worker)), has_unknown_need and needs or {},
  next_due and math.max(next_due - now, 0) or -1, starved, stranded}
