-- purge: waiting or delayed -> revoked, for one queue, or one tenant in it.
-- Returns how many went, and where to go on from, which is nil once it is done.
--
-- It works in bounded steps, so that a deep backlog does not stall Redis. `call.cursor` scans the delayed jobs.
-- uses: end_unrun

local MOST = 1000
local purged = 0

allow_oom()

local function purge_need(lane, need)
  local group = group_of(call.queue, lane, need)
  for _, tenant in ipairs(call.tenant and {call.tenant} or redis.call('ZRANGE', tenants_key(group), 0, MOST - 1)) do
    if purged == MOST then return end
    for _, id in ipairs(redis.call('ZRANGE', line_key(group, tenant), 0, MOST - purged - 1)) do
      leave_line(id, call.queue, lane, need, tenant)
      end_unrun(id, 'revoked', call.reason)
      purged = purged + 1
    end
  end
end

for _, lane in ipairs(LANES) do
  for _, need in ipairs(redis.call('ZRANGE', needs_key(call.queue, lane), 0, -1)) do
    if not is_follow_up(need) then purge_need(lane, need) end
  end
end

local cursor = call.cursor
if purged < MOST then
  local scan = redis.call('ZSCAN', DELAYED, cursor, 'COUNT', MOST)
  for i = 1, #scan[2], 2 do
    local id = scan[2][i]
    local job = redis.call('HMGET', job_key(id), 'queue', 'tenant', 'need')
    if job[1] == call.queue and job[2] == (call.tenant or job[2]) and not is_follow_up(job[3]) then
      redis.call('ZREM', DELAYED, id)
      end_unrun(id, 'revoked', call.reason)
      purged = purged + 1
    end
  end
  cursor = scan[1] ~= '0' and scan[1]
end
wake_workers()
return {purged, cursor}
