-- overview: reads what the status page shows of one tenant, or of all with '*'.
-- Returns the time, the lines (lane, tenant, length, last job or '' for live requests, longest wait in ms), the tokens
-- of each of the last whole steps, the length of a step, the size of the files, and the batches under way.
-- uses: reading usage records

local STEPS_SHOWN = 180

local lines = {}
for _, queue in ipairs({'', unpack(redis.call('HKEYS', BACKLOG))}) do
  each_line(queue, function(lane, tenant, line)
    if tenant == '' or call.tenant ~= '*' and tenant ~= call.tenant then return end
    local first = queue ~= '' and redis.call('ZRANGE', line, 0, 0)[1] or ''
    local since = tonumber(redis.call('HGET', job_key(first), 'since')) or now_ms()
    local last = first ~= '' and redis.call('ZRANGE', line, -1, -1)[1] or ''
    lines[#lines + 1] = {lane, tenant, redis.call('ZCARD', line), last, now_ms() - since}
  end)
end

local pace, step = {}, math.floor(now_ms() / PACE_STEP_MS)
for i = 1, STEPS_SHOWN do pace[i] = counted(pace_key(step - STEPS_SHOWN - 1 + i), call.tenant) end

local under_way = {}
for _, id in ipairs(redis.call('ZRANGE', OWNED, 0, -1)) do
  if is_shown(id, call.tenant) then under_way[#under_way + 1] = shown(id) end
end
return {now_s(), lines, pace, PACE_STEP_MS, counted(STORED, call.tenant), under_way}
