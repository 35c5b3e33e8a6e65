-- overview: reads what the status page shows of one tenant, or of all with '*'.
-- Returns the time, the lines (lane, tenant, length, last job or '' for live requests, longest wait in ms), the tokens
-- of each of the last whole steps, the length of a step, and the size of the files.
-- uses: reading usage records

local STEPS_SHOWN = 180

local lines = {}
each_backlog(function(place, length)
  if place.tenant == '' or call.tenant ~= '*' and place.tenant ~= call.tenant then return end
  local batch = place.queue ~= '' and redis.call('ZRANGE', lines_key(place.group, place.tenant), 0, 0)[1]
  local line = batch and place_at(place.queue, place.lane, place.need, place.tenant, batch)
  local last = line and redis.call('ZRANGE', line.line, -1, -1)[1] or ''
  lines[#lines + 1] = {place.lane, place.tenant, length, last, line and wait_at(line) or 0}
end)

local pace, step = {}, math.floor(now_ms() / PACE_STEP_MS)
for i = 1, STEPS_SHOWN do pace[i] = counted(pace_key(step - STEPS_SHOWN - 1 + i), call.tenant) end

return {now_s(), lines, pace, PACE_STEP_MS, counted(STORED, call.tenant)}
