-- A claim: waiting -> leased, and asked -> granted. Any worker grants any worker's asks, so that all wait in one order.
--
-- A suspect also needs the worker's one suspect slot, and a server with no other suspect.
-- uses: end_unrun memory accounts usage stock workers server_choice server_lists prefixes fronts rules sharing
-- uses: subqueues heads placement turns leasing

local MOST_PROMOTED = 1000
local MOST_BYTES = 64 * 2 ^ 20
local ASKING_MS, HOLDING_MS = 60000, 3000

local is_short_of_memory = false

local function has_memory(subqueue)
  local started = #handed.leases
  local need = subqueue.shared_id and head_of(subqueue) and subqueue.head.place.need or subqueue.need
  if has_room_for_result(need, started) then return true end
  subqueue.is_head_only = head_of(subqueue) and has_room_to_run_again(subqueue.head.member, need, started)
  is_short_of_memory = is_short_of_memory or not subqueue.is_head_only
  -- The next claim takes it apart, and finds those of its lines that have room.
  if subqueue.shared_id and not subqueue.is_head_only then note_unsettled(subqueue.lane) end
  return subqueue.is_head_only
end

local function has_slot(subqueue, is_guarded)
  if subqueue.queue == '' or subqueue.is_foreign then return true end
  local slots, is_critical = call.slots, subqueue.lane == 'critical'
  local most = is_critical and slots.critical or is_guarded and slots.guarded or subqueue.is_task and slots.tasks
    or slots.free
  if #handed.leases >= most or handed.bytes >= (is_critical and slots.critical_bytes or slots.bytes)
    or handed.bytes >= MOST_BYTES or (subqueue.is_suspect and handed.suspect) then
    return false
  end
  return is_critical or subqueue.is_follow_up or not memory() or has_memory(subqueue)
end

local function take_asks()
  if string.find(call.worker, '^gateway%-') then redis.call('SET', ASKING, 1, 'PX', ASKING_MS) end
  local asks = {}
  for _, ask in ipairs(call.asks) do
    local job = ask.job and place_of(ask.job)
    local place = place_at('', job and job.lane or ask.lane, ask.need, ask.tenant, job and job.batch or nil)
    append(asks, ask.permit,
      cjson.encode({place.lane, ask.need, ask.tenant, ask.size, now_ms(), ask.is_a_tasks, place.batch}))
    arrive(call.worker .. '/' .. ask.permit, place, next_sequence())
  end
  call_for_all('HSET', asks_key(call.worker), asks)
  -- Other workers have no use for an ask that this claim cannot grant.
  local had_new_job = has_new_job
  line_up()
  has_new_job = had_new_job
end

local function take_due_jobs()
  expire_jobs()
  for _, id in ipairs(redis.call('ZRANGE', DELAYED, '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, MOST_PROMOTED)) do
    stop_waiting(id)
    put_back(id, 0)
  end
end

-- The job that has left its line, and is not yet under a lease.
local in_between
local set_aside = {}

local function serve(lane_pools)
  while true do
    local candidate, passed = next_candidate(lane_pools, has_slot)
    -- A need without a rule might be the most urgent of all, so nothing goes until the worker has one.
    if not candidate or has_met_new_need or RANKS[candidate.subqueue.lane] > unsettled_rank then return end
    local subqueue, head = candidate.subqueue, candidate.head
    if subqueue.is_foreign or (subqueue.servers and not candidate.server) then
      -- It is its turn, but it is another worker's to take, or too large as yet. Others must not use the room up.
      local server = candidate.server or candidate.server_to_drain
      server.kept_for = subqueue.lane
      if candidate.server then
        must_wake, subqueue.is_done = true, true
      else
        -- While that server drains, other tenants go on at the rest.
        server.state.is_closed, subqueue.head = 1, false
        set_aside[#set_aside + 1] = {subqueue.tenants, head.tenant, head.clock}
        set_score(subqueue.tenants, head.tenant, math.huge)
      end
    else
      in_between = subqueue.queue ~= '' and head.member
      take_turn(candidate, passed)
      if subqueue.queue == '' then grant(candidate) else lease(candidate) end
      in_between = nil
    end
  end
end

-- Notes what is left and why. Returns whether any of it waits only for stock or for its tenant's cap, and the rules by
-- which the worker's queues do.
local function note_the_rest(lane_pools)
  local is_starved, wants = false, {}
  for _, lane_pool in ipairs(lane_pools) do
    for _, subqueue in ipairs(lane_pool.subqueues) do
      local first = not subqueue.is_foreign and members_at(tenants_of(subqueue), 1)
      local is_wanted = first and has_slot(subqueue)
      is_starved = is_starved or is_wanted
      if first and subqueue.tenants.scores[first] ~= math.huge and subqueue.servers then
        pool_state(lane_pool.pool).held_at = latest_sequence()
        note_waiting(subqueue.servers, is_wanted and math.max(call.slots.free - #handed.leases, 0),
          subqueue.lane == 'critical')
        if subqueue.queue ~= '' and not subqueue.is_suspect and is_wanted then
          wants[subqueue.queue] = wants[subqueue.queue] or {}
          wants[subqueue.queue][subqueue.need] = subqueue.servers.text
        end
      end
    end
  end
  return is_starved, wants
end

local function store_wants(wants, is_quiet)
  -- Only a claim that does not see this worker's queues needs telling.
  local queue = next(wants)
  if queue and (flags().is_asking or call.asks[1] or counted(BACKLOG, '*') > counted(BACKLOG, queue)) then
    redis.call('HSET', WANTS, call.worker, cjson.encode({at = now_ms(), queues = wants}))
  elseif not is_quiet and redis.call('HDEL', WANTS, call.worker) == 1 then
    -- Another worker may have left room for this one.
    has_free_stock = true
  end
end

-- Serves the lane pools, and returns what `note_the_rest` does. The jobs that have left their lines must be under a
-- lease even if this fails, or nothing would bring them back.
local function serve_safely(lane_pools)
  local is_served, failure = pcall(serve, lane_pools)
  write_handed()
  for _, tenant in ipairs(set_aside) do set_score(unpack(tenant)) end
  local is_noted, is_starved, wants = pcall(note_the_rest, lane_pools)
  write_fronts()
  write_turns()
  local has_moved = end_moves()
  if in_between then put_back(in_between, 0) end
  if not (is_served and is_noted) then error(failure or is_starved, 0) end
  return is_starved, wants, has_moved
end

local function collect(key)
  local entries = redis.call('LRANGE', key, 0, -1)
  if entries[1] then redis.call('DEL', key) end
  return entries
end

-- Returns the ms until a delayed job is due or one expires, or -1.
local function next_due_ms()
  local soonest = math.huge
  for _, key in ipairs({DELAYED, EXPIRING}) do
    soonest = math.min(soonest, tonumber(redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]) or math.huge)
  end
  return soonest < math.huge and math.max(soonest - now_ms(), 0) or -1
end

local function note_state(is_starved, is_quiet)
  if is_short_of_memory then redis.call('SET', HOLDING, 1, 'PX', HOLDING_MS) end
  if handed.suspect then
    redis.call('HSET', SUSPECT_SLOTS, call.worker, handed.suspect)
  elseif not is_quiet then
    redis.call('HDEL', SUSPECT_SLOTS, call.worker)
  end
  wake_workers(call.worker)
  if #handed.leases < call.slots.free and not flags().has_idle then redis.call('SET', IDLE_WORKERS, 1) end
  if is_starved and not flags().blocked_since then redis.call('SET', BLOCKED_WORKERS, now_ms()) end
end

-- Returns whether all the servers at which permits have just come back are as full again, which is no news to others.
local function is_room_taken_again()
  for name in pairs(servers_freed) do
    local server, stock = servers_read[name], counted(STOCK, name)
    local is_full = server and (stock >= server.upper or (server.state.is_closed and stock > server.lower))
    if not is_full or change_of(STOCK, name) < 0 then return false end
  end
  return true
end

-- Returns what `claiming.py` parses. `freed` is the number of permits that have just come back in the same call.
local function claim(freed)
  local worker = call.worker
  -- Most claims find none of these, which one command tells.
  local is_quiet = not call.asks[1] and redis.call('EXISTS', DELAYED, EXPIRING, PAUSED, WANTS, SUSPECT_SLOTS,
    subqueues_key(''), grants_key(worker), stops_key(worker)) == 0
  if not is_quiet then take_due_jobs() end
  if call.asks[1] then take_asks() end

  local subqueues = list_subqueues(is_quiet)
  local is_ruled = not lacks_a_rule(subqueues)
  if is_ruled and share_subqueues(subqueues) then subqueues = list_subqueues(is_quiet) end
  is_ruled = is_ruled and not lacks_a_rule(subqueues)
  expect_turns(math.min(call.slots.free, math.max(freed, call.expected)) + #call.asks)
  local is_starved, wants, has_moved = serve_safely(is_ruled and lane_pools_of(subqueues) or {})
  if has_free_stock and is_room_taken_again() then has_free_stock = false end
  store_wants(wants, is_quiet)
  note_state(is_starved, is_quiet)

  local stranded, urgent = stranded_needs(subqueues)
  local needs = (has_met_new_need or not is_ruled) and needs_to_learn(subqueues) or {}
  local again_ms = (has_moved or handed.bytes >= MOST_BYTES) and 0 or is_quiet and -1 or next_due_ms()
  return {leases_with_messages(), is_quiet and {} or collect(grants_key(worker)),
    is_quiet and {} or collect(stops_key(worker)), needs, again_ms, is_starved and 1 or 0, stranded, urgent,
    is_short_of_memory and 1 or 0}
end
