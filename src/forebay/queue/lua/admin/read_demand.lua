-- read_demand: reads what scalers and dashboards need.
-- Returns the demand over all queues, and for each queue in the call its depth and its oldest wait in ms.
-- uses: reading

local now = now_ms()

-- Jobs that wait or are leased, and rows to come. One that is due next week or is held must not keep a GPU awake.
local demand = counted(BACKLOG, '*') - redis.call('ZCOUNT', DELAYED, '(' .. now, '+inf')
local paused, unsent = set_of(redis.call('SMEMBERS', PAUSED)), {}
for queue in pairs(paused) do demand = demand - waiting_in(queue) end

local function leave_out(place)
  if place.queue ~= '' and not paused[place.queue] then demand = demand - redis.call('ZCARD', place.line) end
end
each_held_line(leave_out)
each_line(function(place)
  if terms_of(place.tenant).is_paused and not is_follow_up(place.need) then leave_out(place) end
end)
each_unsent(function(place, rows, is_held)
  add(unsent, place.queue, rows)
  if not (is_held or paused[place.queue]) then demand = demand + rows end
end)

for _, note in ipairs(redis.call('HVALS', LIVE)) do
  local requests, lapses_at = unpack(cjson.decode(note))
  if lapses_at >= now then demand = demand + requests end
end

local queues = {}
for i, queue in ipairs(call.queues) do
  local inbox = inbox_length(queue)
  if not paused[queue] then demand = demand + inbox end
  queues[i] = {inbox + waiting_in(queue) + (unsent[queue] or 0), oldest_wait(queue)}
end
return {demand, queues}
