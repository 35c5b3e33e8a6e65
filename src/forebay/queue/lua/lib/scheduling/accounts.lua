-- Virtual time: start-time fair queuing between the tenants of one lane in one pool.
--
-- The record of a lane in a pool has:
--   floor   the virtual time at which the last turn started. No later turn starts before it
--   entry   where a tenant that was idle starts
--   top     the latest virtual time that any tenant has had
--   credit  what the starvation guard owes the lane
--   turn    the sequence at its last turn
--   alone   the clock of the tenant that had the last turn, if no other has waited since before it
--   output  the mean length of its answers, which stands in for a new tenant's
-- The pool's own has held_at, the sequence when a claim last left something waiting.
--
-- A tenant's account has:
--   clock   the virtual time at which its next turn may start
--   owed    what its ended requests cost beyond their estimates. It is paid with the next turn, so that a reply
--           need not reorder the tenants
--   level, at   the same in small, between the tenant's own subqueues, by their labels
--   weight  its weight at its last turn
--   seen    by label, what replies have shown of its requests: their guessed, used, cached and output tokens

local SLOTS_POOL = '-'
local ACCOUNT_SECONDS = 3600
local LEARNING_RATE, MOST_SEEN, NOTHING_SEEN = 0.1, 32, {}
-- A refund is paid out by charging less, but never less than this share, so that others' turns still come.
local LEAST_CHARGE = 1 / 8
-- Of a turn. At 0 a stream of new tenants would hold virtual time still, and shut the old ones out.
local ENTRY_LAG = 1 / 4

local function account_of(pool, lane, tenant) return record(account_name(pool, lane, tenant), ACCOUNT_SECONDS) end
local function lane_state(pool, lane) return record(lane_name(pool, lane)) end
local function pool_state(pool) return record(pool_name(pool)) end

local function seen_of(account, label) return account.seen and account.seen[label] or NOTHING_SEEN end

local function enter(account, state, tenant)
  local weight, floor = terms_of(tenant).weight, state.floor or 0
  local lead = (account.clock or 0) - floor
  if lead > 0 and (account.weight or weight) ~= weight then
    account.clock, account.weight = account.clock + lead * (account.weight / weight - 1), weight
  end
  state.alone = nil
  if (account.clock or 0) < floor and (account.owed or 0) < 0 then account.owed = nil end
  account.clock = math.max(account.clock or 0, state.entry or 0)
  state.top = math.max(state.top or 0, account.clock)
end

-- Moves a pool's clock up to tenants that bring their virtual times from another, as when servers change their model.
local function catch_up(state, time)
  if time > (state.top or 0) then state.floor, state.entry, state.top = time, time, time end
end

local function place_among_own(account, label)
  return math.max(account.at and account.at[label] or 0, account.level or 0)
end

local function charge_among_own(account, label, cost)
  account.level, account.at = place_among_own(account, label), account.at or {}
  for other, at in pairs(account.at) do
    if at <= account.level then account.at[other] = nil end
  end
  account.at[label] = account.level + cost
end

-- Charges a tenant for a candidate of turns.lua. While no other tenant waits, an error in the estimate is not owed.
local function charge(candidate)
  local account, subqueue, cost = candidate.head.account, candidate.subqueue, candidate.cost
  local state, weight = subqueue.lane_pool.state, terms_of(candidate.head.tenant).weight
  local due, floor = cost + (candidate.has_rival and account.owed or 0), state.floor or 0
  local paid, start = math.max(due, cost * LEAST_CHARGE), math.max(account.clock, floor)
  account.clock, account.owed, account.weight = start + paid / weight, due - paid, weight
  state.alone = not candidate.has_rival and account.clock or nil
  -- It grows by steps, or a tenant that came just after one large turn would wait for many small ones.
  local last_lag = (state.entry or 0) - floor
  local lag = math.min(math.min(paid, cost) / weight * ENTRY_LAG, last_lag > 0 and 2 * last_lag or math.huge)
  state.floor, state.entry, state.top = start, start + lag, math.max(state.top or 0, account.clock)
  if subqueue.lane_pool.subqueues[2] then charge_among_own(account, subqueue.label, cost) end
end

local function learnt(mean, value) return mean and mean + (value - mean) * LEARNING_RATE or value end

local function learn(account, permit, use)
  local seen = seen_of(account, permit.label)
  if seen == NOTHING_SEEN then
    local labels = 0
    for _ in pairs(account.seen or {}) do labels = labels + 1 end
    -- A tenant that goes through many adapters must not make its account large.
    seen, account.seen = {}, labels < MOST_SEEN and account.seen or {}
    account.seen[permit.label] = seen
  end
  seen.guessed, seen.used = learnt(seen.guessed, math.max(permit.tokens, 1)), learnt(seen.used, use.prompt)
  seen.output = learnt(seen.output, use.output)
  if use.cached > 0 or seen.cached then seen.cached = learnt(seen.cached, use.cached) end
end

-- Refunds an overcharge. The clock goes back as far as a new tenant's, and the rest is credit if a rival had turns.
local function refund(account, permit)
  local weight, entry = terms_of(permit.tenant).weight, lane_state(permit.pool, permit.lane).entry or 0
  local back = math.min(permit.cost / weight, math.max((account.clock or 0) - entry, 0))
  if back > 0 then
    account.clock = account.clock - back
    local queue, need = string.match(permit.label, '^(.-):(.*)$')
    redis.call('ZADD', tenants_key(group_of(queue, permit.lane, need)), 'XX', 'LT', account.clock, permit.tenant)
  end
  if permit.had_rival then account.owed = (account.owed or 0) - (permit.cost - back * weight) end
end

local line_errors = {}

local function correct_lines()
  for lines, errors in pairs(line_errors) do
    for line, by in pairs(errors) do redis.call('ZADD', lines, 'XX', 'INCR', by, line) end
  end
  line_errors = {}
end

local function correct_line(permit, cost)
  if not permit.lines or cost == permit.cost or (batch_of(permit.batch) or NOTHING_SEEN).due then return end
  line_errors[permit.lines] = line_errors[permit.lines] or {}
  add(line_errors[permit.lines], permit.line, cost - permit.cost)
  finally(correct_lines)
end

-- Corrects a charge from the reply. `use` is nil if the server did no work, and has no tokens if the reply gave none.
local function correct_charge(permit, use)
  local account, cost = account_of(permit.pool, permit.lane, permit.tenant), permit.cost
  if not use then
    correct_line(permit, 0)
    return refund(account, permit)
  end
  local state, batch, terms = lane_state(permit.pool, permit.lane), batch_of(permit.batch), policy()
  if use.prompt and permit.tokens and terms.sizer == 'tokens' then
    cost = charged_tokens(use.prompt, use.cached) * terms.prompt_cost + use.output * terms.output_cost
    learn(account, permit, use)
    state.output = learnt(state.output, use.output)
  end
  correct_line(permit, cost)
  if batch then batch.cost, batch.busy = (batch.cost or 0) + cost, (batch.busy or 0) + (use.ms or 0) end
  if permit.is_guarded then state.credit = (state.credit or 0) - (cost - permit.cost) end
  if not permit.had_rival and account.clock and state.alone == account.clock then
    -- It kept nobody waiting, so whoever comes next has no claim for it.
    state.entry = math.max(state.entry or 0, math.min(permit.finish or 0, account.clock))
  else
    account.owed = (account.owed or 0) + cost - permit.cost
  end
  if permit.is_a_tasks then
    -- Or slots would go by the number of jobs, and that would decide the shares of the servers too.
    local for_slots = account_of(SLOTS_POOL, permit.lane, permit.tenant)
    for_slots.owed = (for_slots.owed or 0) + cost
  end
end
