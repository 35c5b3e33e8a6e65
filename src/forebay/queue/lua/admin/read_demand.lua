-- read_demand: reads what scalers and dashboards need.
-- Returns the demand over all queues, and for each queue in the call its depth and its oldest wait in ms.
-- uses: reading

local now = now_ms()

-- Jobs that wait or are leased, and rows to come. One that is due next week or is held must not keep a GPU awake.
local demand = counted(BACKLOG, '*') - redis.call('ZCOUNT', DELAYED, '(' .. now, '+inf')
local paused, waiting = set_of(redis.call('SMEMBERS', PAUSED)), {}
each_backlog(function(place, length, is_held, is_unsent)
  if place.queue == '' then return end
  add(waiting, place.queue, length)
  demand = demand + (is_unsent and length or 0) - ((is_held or paused[place.queue]) and length or 0)
end)

for _, note in ipairs(redis.call('HVALS', LIVE)) do
  local requests, lapses_at = unpack(cjson.decode(note))
  if lapses_at >= now then demand = demand + requests end
end

local queues = {}
for i, queue in ipairs(call.queues) do
  local inbox = inbox_length(queue)
  if not paused[queue] then demand = demand + inbox end
  queues[i] = {inbox + (waiting[queue] or 0), oldest_wait(queue)}
end
return {demand, queues}
