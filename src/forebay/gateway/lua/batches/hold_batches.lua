-- hold_batches: renews the holds in `call.held`, and takes some more batches under the fence `call.owner`.
-- Returns the state of each that is held now, the items of those that were taken, and their tenants' stored terms.
--
-- `call.budgets` has the token budgets of the settings. A batch of the Batch API is held while its tenant's is spent.
-- uses: usage records

local MOST_TAKEN = 50

allow_oom()
local now, states, taken, renewals, terms = now_ms(), {}, {}, {}, {}

local function hold(id, kind, status, expires_at)
  local batch = batch_of(id)
  local budget = kind ~= 'handed' and (terms_of(batch.tenant).token_budget or call.budgets[batch.tenant])
  batch.is_over_budget = budget and spent_by(batch.tenant) >= budget and 1 or nil
  review_hold(batch)
  if batch.stop == 'cancelled' and (status == 'validating' or status == 'in_progress') then
    set_status(id, 'cancelling')
  end
  if batch.expires and math.floor(batch.deadline / 1000) ~= tonumber(expires_at) then
    redis.call('HSET', item_key(id), 'expires_at', math.floor(batch.deadline / 1000))
  end
  append(renewals, now + call.hold_ms, id)
  terms[batch.tenant] = terms[batch.tenant] or redis.call('HGET', TENANTS, batch.tenant) or '{}'
  states[#states + 1] = {id, batch.stop or '', batch.is_held or 0, batch.jobs, batch.queued, batch.delayed,
    batch.ended or 0, batch.withdrawn or 0}
end

for id, owner in pairs(call.held) do
  local item = redis.call('HMGET', item_key(id), 'owner', 'kind', 'status', 'expires_at')
  if item[1] == owner and batch_of(id) then hold(id, unpack(item, 2)) end
end

for _, id in ipairs(redis.call('ZRANGE', OWNED, '-inf', now, 'BYSCORE', 'LIMIT', 0, MOST_TAKEN)) do
  if not call.held[id] and batch_of(id) then
    redis.call('HSET', item_key(id), 'owner', call.owner)
    hold(id, unpack(redis.call('HMGET', item_key(id), 'kind', 'status', 'expires_at')))
    taken[#taken + 1] = shown(id)
  end
end
call_for_all('ZADD', OWNED, renewals)
wake_workers()
return {states, taken, cjson.encode(terms)}
