-- read_demand: reads what scalers and dashboards need.
-- Returns the demand over all queues, and for each queue in the call its depth and its oldest wait in ms.
-- uses: reading

local now = now_ms()

-- Jobs that wait or are leased. One that is due next week, or whose queue is paused, must not keep a GPU awake.
local demand = -redis.call('ZCOUNT', DELAYED, '(' .. now, '+inf')
for _, jobs in ipairs(redis.call('HVALS', BACKLOG)) do demand = demand + jobs end
local paused = set_of(redis.call('SMEMBERS', PAUSED))
for queue in pairs(paused) do demand = demand - redis.call('LLEN', tally_key(queue)) end

for _, batch in ipairs(redis.call('ZRANGE', BATCHES, now, '+inf', 'BYSCORE')) do
  -- A gateway notes its live requests here too, and they are in no queue.
  if not paused[call.batch_queue] or string.find(batch, '^gateway%-') then
    demand = demand + (redis.call('HGET', UNREAD, batch) or 0)
  end
end

local queues = {}
for i, queue in ipairs(call.queues) do
  local inbox = inbox_length(queue)
  if not paused[queue] then demand = demand + inbox end
  queues[i] = {inbox + redis.call('LLEN', tally_key(queue)), oldest_wait(queue)}
end
return {demand, queues}
