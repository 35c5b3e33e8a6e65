-- purge: waiting or delayed -> revoked, for one queue. Returns how many went, and where to go on from.
--
-- It works in bounded steps, so that a deep backlog does not stall Redis. `call.cursor` scans the delayed
-- jobs; the call is done when it returns a cursor of '0' with nothing purged.

local MOST = 1000
local purged = 0

local function revoke(id)
  remove_job(id, call.queue, call.ttl)
  store_result(id, ARGV[call.outcome_head] .. cjson.encode(id) .. '}', call.ttl)
  purged = purged + 1
end

for _, lane in ipairs(LANES) do
  while purged < MOST do
    local need = redis.call('ZRANGE', needs_key(call.queue, lane), 0, 0)[1]
    if not need then break end
    local group = group_of(call.queue, lane, need)
    local tenant = redis.call('ZRANGE', tenants_key(group), 0, 0)[1]
    for _, id in ipairs(redis.call('ZRANGE', line_key(group, tenant), 0, MOST - purged - 1)) do
      leave_line(id, call.queue, lane, need, tenant)
      revoke(id)
    end
  end
end

local scan = redis.call('ZSCAN', DELAYED, call.cursor, 'COUNT', MOST)
for i = 1, #scan[2], 2 do
  local id = scan[2][i]
  if redis.call('HGET', job_key(id), 'queue') == call.queue then
    redis.call('ZREM', DELAYED, id)
    revoke(id)
  end
end
return {purged, scan[1]}
