-- hold_batches: renews the holds in `call.held`, and takes up to one more batch under the fence `call.owner`.
-- Returns for each that is still held, and for the one taken: the batch, its tenant's stored terms, the tokens that the
-- tenant has used this month, and the time.
-- uses: usage records

allow_oom()
local now, held = now_ms(), {}

local function hold(id)
  local tenant = redis.call('HGET', item_key(id), 'tenant')
  redis.call('ZADD', OWNED, now + call.hold_ms, id)
  held[#held + 1] = {shown(id), redis.call('HGET', TENANTS, tenant) or '{}', spent_by(tenant), now_s()}
end

for id, owner in pairs(call.held) do
  if redis.call('HGET', item_key(id), 'owner') == owner then hold(id) end
end

-- Returns the oldest waiting batch of the tenant that has the fewest under way.
local function next_in_line()
  local best, least = nil, call.most_of_a_tenant
  for _, tenant in ipairs(redis.call('HKEYS', IN_LINE)) do
    local first, fed = redis.call('ZRANGE', list_key(tenant, 'unstarted'), 0, 0)[1], counted(FED, tenant)
    if fed < least or best and fed == least and first < best then best, least = first, fed end
  end
  return best
end

local function first_until(key, time) return redis.call('ZRANGE', key, '-inf', time, 'BYSCORE', 'LIMIT', 0, 1)[1] end

local function first_orphan_to_end()
  for _, id in ipairs(redis.call('ZRANGE', OWNED, '-inf', now, 'BYSCORE')) do
    local status, expires_at = unpack(redis.call('HMGET', item_key(id), 'status', 'expires_at'))
    if status == 'cancelling' or status == 'finalizing' or tonumber(expires_at) <= now_s() then return id end
  end
end

-- One that only has to be ended needs no turn, and may take the places that are kept for that.
local id = call.has_room and first_until(OWNED, now)
  or call.has_room_to_end and (first_orphan_to_end() or first_until(UNSTARTED, now_s()))
  or call.has_room and next_in_line()
if id then
  local tenant = redis.call('HGET', item_key(id), 'tenant')
  if redis.call('ZREM', UNSTARTED, id) == 1 then
    redis.call('ZREM', list_key(tenant, 'unstarted'), id)
    count(IN_LINE, tenant, -1)
    count(FED, tenant, 1)
  end
  redis.call('HSET', item_key(id), 'owner', call.owner)
  hold(id)
end
return held
