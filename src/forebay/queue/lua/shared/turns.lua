-- Whose turn it is. A "bid" is the request that a contender would send next, with the server that it would go to.

-- In turns. A request whose preferred server has room goes ahead of its tenant's others, but not for ever.
local WARM_HEAD_START = 512

local function turn_of(offer)
  local server = offer.preferred and marks_of(offer.preferred)
  return offer.turn - (server and is_open(server, offer) and WARM_HEAD_START or 0)
end

-- Tenants go by virtual time, and one tenant's models by the tokens that each has had.
local function goes_first(offer, other)
  local head, others = offer.head, other.head
  if head.clock ~= others.clock then return head.clock < others.clock end
  if head.tenant ~= others.tenant then return head.tenant < others.tenant end
  local place, others_place = place_among_own(head.account, offer.label), place_among_own(head.account, other.label)
  if place ~= others_place then return place < others_place end
  return turn_of(offer) < turn_of(other)
end

-- `has_slot(offer, is_guarded)` says whether the worker could take the job. `against` is a critical bid that this one
-- would go in place of, and so with some of its rights. Room only shrinks in a claim, so what is blocked stays so.
local function bid_of(contender, has_slot, against)
  local blocked = against and 'blocked_against' .. against.offer.pool or 'is_blocked'
  while true do
    local best, has_rival
    for _, offer in ipairs(contender.offers) do
      local head = not offer.is_done and not offer[blocked] and has_slot(offer, against) and head_of(offer)
      if head then
        has_rival = has_rival or head.has_rival or (best and best.head.tenant ~= head.tenant)
        if not best or goes_first(offer, best) then best = offer end
      end
    end
    if not best then return nil end
    local head = best.head
    local bid = {offer = best, head = head, has_rival = has_rival, sequences = head.size and head.size[5] or 1}
    bid.units, bid.cost = estimate(head.size, seen_of(head.account, best.label, best.pool, best.lane))
    if not best.servers then return bid end
    bid.server, bid.server_to_drain =
      roomiest(best, bid.units, bid.sequences, against and against.offer.pool == best.pool)
    if bid.server or bid.server_to_drain then return bid end
    best[blocked] = true
  end
end

local function highest_bid(contenders, has_slot)
  local best, best_turn
  for _, contender in ipairs(contenders) do
    if best and contender.rank > best.offer.contender.rank then break end
    local turn = contender.state['turn:' .. contender.lane] or 0
    local bid = (not best or turn < best_turn) and bid_of(contender, has_slot)
    if bid then best, best_turn = bid, turn end
  end
  return best
end

-- The bid of the highest lane, unless the starvation guard owes a lower one a turn. Also returns those passed over.
local function next_bid(contenders, has_slot)
  local best, passed = highest_bid(contenders, has_slot), {}
  for _, contender in ipairs(best and contenders or {}) do
    local is_lower = contender.rank > best.offer.contender.rank and (policy().shares[contender.lane] or 0) > 0
    local bid = is_lower and bid_of(contender, has_slot, best.offer.lane == 'critical' and best)
    if bid and (contender.state['credit:' .. contender.lane] or 0) >= bid.cost then
      bid.is_guarded = true
      return bid, {}
    end
    passed[#passed + 1] = bid or nil
  end
  return best, passed
end

-- A lane earns its share of each turn that it could have had. Pools have no common unit, so between them turns count.
local function settle_guard(bid, passed)
  local state, credit = bid.offer.contender.state, 'credit:' .. bid.offer.lane
  state[credit] = bid.is_guarded and state[credit] - bid.cost or nil
  for _, other in ipairs(passed) do
    local lane, earned = other.offer.lane, other.offer.pool == bid.offer.pool and bid.cost or other.cost
    state, credit = other.offer.contender.state, 'credit:' .. lane
    state[credit] = (state[credit] or 0) + earned * policy().shares[lane] / (1 - policy().guarded)
  end
end

-- Takes the bid's member out of its line, and charges for it.
local function take_turn(bid, passed)
  local offer, head = bid.offer, bid.head
  charge(bid)
  settle_guard(bid, passed)
  if head.has_more then
    tally(offer.queue, offer.lane, offer.need, -redis.call('ZREM', line_key(offer.group, head.tenant), head.member))
    redis.call('ZADD', tenants_key(offer.group), head.account.clock, head.tenant)
  else
    leave_line(head.member, offer.queue, offer.lane, offer.need, head.tenant)
  end
  offer.head, offer.turn, offer.has_had_turn = nil, next_sequence(), true
  offer.contender.state['turn:' .. offer.lane] = offer.turn
end
