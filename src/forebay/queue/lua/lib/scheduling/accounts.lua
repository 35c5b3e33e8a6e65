-- Virtual time: start-time fair queuing between the tenants of one lane in one pool.
--
-- A pool's record has, each with ':LANE' after it:
--   floor   the virtual time at which the last turn started. No later turn starts before it
--   entry   where a tenant that was idle starts
--   top     the latest virtual time that any tenant has had
--   credit  what the starvation guard owes the lane
--   turn    the sequence at its last turn
--   alone   the clock of the tenant that had the last turn, if no other has waited since before it
--   output  the mean length of its answers, which stands in for a new tenant's
-- and held_at, the sequence when a claim last left something waiting.
--
-- A tenant's account has:
--   clock   the virtual time at which its next turn may start
--   owed    what its ended requests cost beyond their estimates. It is paid with the next turn, so that a reply
--           need not reorder the tenants
--   level, at:LABEL   the same in small, between the tenant's own models and tasks
--   weight  its weight at its last turn
--   guessed:LABEL, used:LABEL, cached:LABEL, output:LABEL   what replies have shown of its requests

local SLOTS_POOL = '-'
local ACCOUNT_SECONDS = 3600
local LEARNING_RATE = 0.1
-- A refund is paid out by charging less, but never less than this share, so that others' turns still come.
local LEAST_CHARGE = 1 / 8
-- Of a turn. At 0 a stream of new tenants would hold virtual time still, and shut the old ones out.
local ENTRY_LAG = 1 / 4

local function account_of(pool, lane, tenant) return record(account_key(pool, lane, tenant), ACCOUNT_SECONDS) end

local function seen_of(account, label, pool, lane)
  return {guessed = account['guessed:' .. label], used = account['used:' .. label],
    cached = account['cached:' .. label],
    output = account['output:' .. label] or record(pool_key(pool))['output:' .. lane]}
end

local function enter(account, pool, lane, tenant)
  local state, weight = record(pool_key(pool)), terms_of(tenant).weight
  local lead = (account.clock or 0) - (state['floor:' .. lane] or 0)
  if lead > 0 and (account.weight or weight) ~= weight then
    account.clock, account.weight = account.clock + lead * (account.weight / weight - 1), weight
  end
  state['alone:' .. lane] = nil
  if (account.clock or 0) < (state['floor:' .. lane] or 0) and (account.owed or 0) < 0 then account.owed = nil end
  account.clock = math.max(account.clock or 0, state['entry:' .. lane] or 0)
  state['top:' .. lane] = math.max(state['top:' .. lane] or 0, account.clock)
end

-- Moves a pool's clock up to tenants that bring their virtual times from another, as when servers change their model.
local function catch_up(pool, lane, time)
  local state = record(pool_key(pool))
  if time > (state['top:' .. lane] or 0) then
    state['floor:' .. lane], state['entry:' .. lane], state['top:' .. lane] = time, time, time
  end
end

local function place_among_own(account, label) return math.max(account['at:' .. label] or 0, account.level or 0) end

-- Charges a tenant for a candidate of turns.lua. While no other tenant waits, an error in the estimate is not owed.
local function charge(candidate)
  local account, subqueue, cost = candidate.head.account, candidate.subqueue, candidate.cost
  local state, lane, weight = record(pool_key(subqueue.pool)), subqueue.lane, terms_of(candidate.head.tenant).weight
  local due = cost + (candidate.has_rival and account.owed or 0)
  local paid = math.max(due, cost * LEAST_CHARGE)
  local start = math.max(account.clock, state['floor:' .. lane] or 0)
  account.clock, account.owed, account.weight = start + paid / weight, due - paid, weight
  state['alone:' .. lane] = not candidate.has_rival and account.clock or nil
  -- It grows by steps, or a tenant that came just after one large turn would wait for many small ones.
  local last_lag = (state['entry:' .. lane] or 0) - (state['floor:' .. lane] or 0)
  local lag = math.min(math.min(paid, cost) / weight * ENTRY_LAG, last_lag > 0 and 2 * last_lag or math.huge)
  state['floor:' .. lane], state['entry:' .. lane] = start, start + lag
  state['top:' .. lane] = math.max(state['top:' .. lane] or 0, account.clock)

  if #subqueue.lane_pool.subqueues > 1 then
    account.level = place_among_own(account, subqueue.label)
    for field, at in pairs(account) do
      if string.sub(field, 1, 3) == 'at:' and at <= account.level then account[field] = nil end
    end
    account['at:' .. subqueue.label] = account.level + cost
  end
end

local function learn(account, field, value)
  account[field] = account[field] and account[field] + (value - account[field]) * LEARNING_RATE or value
end

-- Refunds an overcharge. The clock goes back as far as a new tenant's, and the rest is credit if a rival had turns.
local function refund(account, permit)
  local weight, entry = terms_of(permit.tenant).weight, record(pool_key(permit.pool))['entry:' .. permit.lane] or 0
  local back = math.min(permit.cost / weight, math.max((account.clock or 0) - entry, 0))
  if back > 0 then
    account.clock = account.clock - back
    local queue, need = string.match(permit.label, '^(.-):(.*)$')
    redis.call('ZADD', tenants_key(group_of(queue, permit.lane, need)), 'XX', 'LT', account.clock, permit.tenant)
  end
  if permit.had_rival then account.owed = (account.owed or 0) - (permit.cost - back * weight) end
end

local function correct_line(permit, cost)
  local batch = batch_of(permit.batch)
  if not permit.lines or cost == permit.cost or (batch and batch.due) then return end
  redis.call('ZADD', permit.lines, 'XX', 'INCR', cost - permit.cost, permit.batch or '')
end

-- Corrects a charge from the reply. `use` is nil if the server did no work, and has no tokens if the reply gave none.
local function correct_charge(permit, use)
  local account, cost = account_of(permit.pool, permit.lane, permit.tenant), permit.cost
  if not use then
    correct_line(permit, 0)
    return refund(account, permit)
  end
  local state, lane = record(pool_key(permit.pool)), permit.lane
  if use.prompt and permit.tokens and policy().sizer == 'tokens' then
    cost = charged_tokens(use.prompt, use.cached) * policy().prompt_cost + use.output * policy().output_cost
    learn(account, 'guessed:' .. permit.label, math.max(permit.tokens, 1))
    learn(account, 'used:' .. permit.label, use.prompt)
    local cached = 'cached:' .. permit.label
    if use.cached > 0 or account[cached] then learn(account, cached, use.cached) end
    learn(account, 'output:' .. permit.label, use.output)
    learn(state, 'output:' .. lane, use.output)
  end
  correct_line(permit, cost)
  if batch_of(permit.batch) then meter_batch(batch_of(permit.batch), use, cost) end
  if permit.is_guarded then state['credit:' .. lane] = (state['credit:' .. lane] or 0) - (cost - permit.cost) end
  if not permit.had_rival and account.clock and state['alone:' .. lane] == account.clock then
    -- It kept nobody waiting, so whoever comes next has no claim for it.
    state['entry:' .. lane] = math.max(state['entry:' .. lane] or 0, math.min(permit.finish or 0, account.clock))
  else
    account.owed = (account.owed or 0) + cost - permit.cost
  end
  if permit.is_a_tasks then
    -- Or slots would go by the number of jobs, and that would decide the shares of the servers too.
    local for_slots = account_of(SLOTS_POOL, permit.lane, permit.tenant)
    for_slots.owed = (for_slots.owed or 0) + cost
  end
end
