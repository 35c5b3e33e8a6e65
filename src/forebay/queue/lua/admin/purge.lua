-- purge: waiting or delayed -> revoked, for one queue, or one tenant in it.
-- Returns how many went, and where to go on from, which is nil once it is done.
--
-- It works in bounded steps, so that a deep backlog does not stall Redis. `call.cursor` scans the delayed jobs.
-- uses: end_unrun reading

local MOST = 1000
local purged = 0

allow_oom()

local function purge_line(place)
  local is_wanted = place.queue == call.queue and place.tenant == (call.tenant or place.tenant)
  if purged == MOST or not is_wanted or is_follow_up(place.need) then return end
  for _, id in ipairs(redis.call('ZRANGE', place.line, 0, MOST - purged - 1)) do
    leave_line(id, place)
    end_unrun(id, 'revoked', call.reason)
    purged = purged + 1
  end
end

each_line(purge_line, call.queue, call.tenant)
each_held_line(purge_line)

local cursor = call.cursor
if purged < MOST then
  local scan = redis.call('ZSCAN', DELAYED, cursor, 'COUNT', MOST)
  for i = 1, #scan[2], 2 do
    local id = scan[2][i]
    local job = job_of(id)
    if job and job.queue == call.queue and job.tenant == (call.tenant or job.tenant) and not is_follow_up(job.need) then
      stop_waiting(id)
      end_unrun(id, 'revoked', call.reason)
      purged = purged + 1
    end
  end
  cursor = scan[1] ~= '0' and scan[1]
end
wake_workers()
return {purged, cursor}
