-- Whose turn it is. A "candidate" is the request that a lane pool would send next, with the server that it would go to.

-- How many of a line's members are looked at, for each server and at most, while its first waits for a warm server.
local LOOKAHEAD, MOST_LOOKAHEAD = 32, 256
-- An ask is passed only by those that came this soon after it.
local OVERTAKING_MS = 1000
-- A row is passed only for this long, since its server may be taken up by long answers.
local PASSED_MS = 10000

-- Returns whether one job goes before another. Tenants go by virtual time, and a tenant's models by their tokens, unless
-- a deadline presses.
local function goes_first(subqueue, other)
  local head, others = subqueue.head, other.head
  if head.clock ~= others.clock then return head.clock < others.clock end
  if head.tenant ~= others.tenant then return head.tenant < others.tenant end
  if head.due ~= others.due then return (head.due or math.huge) < (others.due or math.huge) end
  local place, others_place = place_among_own(head.account, subqueue.label), place_among_own(head.account, other.label)
  if place ~= others_place then return place < others_place end
  return subqueue.turn < other.turn
end

local function candidate_for(subqueue, head, has_rival, is_guarded)
  local size = head.size
  local units, cost = estimate(size, seen_of(head.account, subqueue.label), subqueue.lane_pool.state.output)
  local candidate = {subqueue = subqueue, head = head, has_rival = has_rival, sequences = size and size[5] or 1,
    prefixes = size and size[6], units = units, cost = cost, server = false}
  if subqueue.servers then choose_server(candidate, is_guarded) end
  return candidate
end

-- Returns a later member of a cold candidate's line that loses nothing by going now, or else that candidate. Only asks
-- and a feeder's rows change places. Whoever sent other jobs may be reading their results in order.
local function past_the_cold(cold, is_guarded)
  local subqueue, head = cold.subqueue, cold.head
  if subqueue.lane == 'critical' or not (head.since or (head.batch and head.batch.feeder)) then return cold end
  local batch = not head.since and head.batch
  if batch and batch.passed ~= head.member then batch.passed, batch.passed_at = head.member, now_ms() end
  if subqueue.is_head_only or (batch and now_ms() > batch.passed_at + PASSED_MS) then return cold end
  -- Room only shrinks in a claim, so those that were passed once need no second look.
  local line = head.line
  for rank = line.passed or 2, math.min(LOOKAHEAD * #names_of(head.servers), MOST_LOOKAHEAD) + 1 do
    local member, follower = members_at(line, rank)
    if not member then break end
    local other = with_member(setmetatable({}, {__index = head}), subqueue, member, follower)
    local is_too_late = head.since and other.since > head.since + OVERTAKING_MS
    local candidate = not is_too_late and candidate_for(subqueue, other, cold.has_rival, is_guarded)
    if candidate and candidate.server and not candidate.is_cold then
      line.passed = rank
      return candidate
    end
  end
  line.passed = nil
  return cold
end

-- Returns a lane pool's candidate. `has_slot(subqueue, is_guarded)` says whether the worker could take the job.
-- `against` is a critical candidate that this one would replace. Room only shrinks in a claim, so a block lasts.
local function candidate_of(lane_pool, has_slot, against)
  local blocked = against and 'blocked_against' .. against.subqueue.pool or 'is_blocked'
  while true do
    local best, has_rival
    for _, subqueue in ipairs(lane_pool.subqueues) do
      local head = not subqueue.is_done and not subqueue[blocked] and has_slot(subqueue, against) and head_of(subqueue)
      if head then
        has_rival = has_rival or head.has_rival or (best and best.head.tenant ~= head.tenant)
        if not best or goes_first(subqueue, best) then best = subqueue end
      end
    end
    if not best then return nil end
    local is_guarded = against and against.subqueue.pool == best.pool
    local candidate = candidate_for(best, best.head, has_rival, is_guarded)
    if candidate.is_cold then return past_the_cold(candidate, is_guarded) end
    if not best.servers or candidate.server or candidate.server_to_drain then return candidate end
    best[blocked] = true
  end
end

local function best_candidate(lane_pools, has_slot)
  local best, best_turn
  for _, lane_pool in ipairs(lane_pools) do
    if best and lane_pool.lane ~= best.subqueue.lane then break end
    local turn = lane_pool.state.turn or 0
    local candidate = (not best or turn < best_turn) and candidate_of(lane_pool, has_slot)
    if candidate then best, best_turn = candidate, turn end
  end
  return best
end

local NONE_PASSED = {}

-- Returns the highest lane's candidate, unless the starvation guard owes a lower one a turn, and those passed over.
local function next_candidate(lane_pools, has_slot)
  local best = best_candidate(lane_pools, has_slot)
  if not best or lane_pools[#lane_pools].lane == best.subqueue.lane then return best, NONE_PASSED end
  local passed = {}
  for _, lane_pool in ipairs(lane_pools) do
    local rank = RANKS[lane_pool.lane]
    local may_go = rank > RANKS[best.subqueue.lane] and rank <= unsettled_rank
      and (policy().shares[lane_pool.lane] or 0) > 0
    local candidate = may_go and candidate_of(lane_pool, has_slot, best.subqueue.lane == 'critical' and best)
    if candidate and (lane_pool.state.credit or 0) >= candidate.cost then
      candidate.is_guarded = true
      return candidate, NONE_PASSED
    end
    passed[#passed + 1] = candidate or nil
  end
  return best, passed
end

-- Credits each lane its share of a turn that it could have had. Pools have no common unit, so across them turns count.
local function settle_guard(candidate, passed)
  local state = candidate.subqueue.lane_pool.state
  state.credit = candidate.is_guarded and state.credit - candidate.cost or nil
  for _, other in ipairs(passed) do
    local earned = other.subqueue.pool == candidate.subqueue.pool and candidate.cost or other.cost
    local share = policy().shares[other.subqueue.lane] / (1 - policy().guarded)
    add(other.subqueue.lane_pool.state, 'credit', earned * share)
  end
end

-- A batch's first rows cost one turn together, so that a trial has its answers at once.
local TRIAL_ROWS = 32
local PASSED_AT_AN_END = 1 / 4

-- A line that ends takes its charge with it. Unless time passed for the others, short lines could shut them out.
local function let_time_pass(head, cost)
  local lines = head.lines
  write_front(lines)
  local last = redis.call('ZRANGE', lines.key, 0, 1, 'REV', 'WITHSCORES')
  local at = last[1] ~= head.name and 1 or 3
  set_score(lines, last[at], last[at + 1] - cost * PASSED_AT_AN_END)
end

-- Charges the candidate's line, among the others of its tenant. Returns its name if the reply has to correct that.
local function charge_line(candidate, head, has_more)
  local batch = head.batch
  if batch and head.place.queue ~= '' then batch.turns = (batch.turns or 0) + 1 end
  if head.due or not head.has_other_lines then return nil end
  local is_trial = batch and (batch.turns or 0) <= TRIAL_ROWS
  set_score(head.lines, head.name, head.lines.scores[head.name] + candidate.cost / (is_trial and TRIAL_ROWS or 1))
  if not has_more then let_time_pass(head, candidate.cost) end
  return not is_trial and head.name or nil
end

-- Takes the candidate out of its line, and charges for it.
local function take_turn(candidate, passed)
  local subqueue, member = candidate.subqueue, candidate.head.member
  -- A member that passes others has a head of its own, but the line's state is in the subqueue's.
  local head = subqueue.head
  local has_more = select(2, members_at(head.line, 1)) ~= nil
  charge(candidate)
  settle_guard(candidate, passed)
  candidate.line = charge_line(candidate, head, has_more)
  remove_member(head.line, member)
  note_left(member, head.place)
  head.run = head.run - 1
  if not has_more then
    note_empty(head.place)
    drop_line(subqueue, head)
  end
  if (has_more or head.has_other_lines) and select(2, members_at(subqueue.tenants, 1)) then
    set_score(subqueue.tenants, head.tenant, head.account.clock)
  end
  subqueue.head = false
  if not subqueue.is_alone then
    set_turn(subqueue, next_sequence())
    subqueue.lane_pool.state.turn = subqueue.turn
  end
end
