-- demand: reads what scalers and dashboards need.
-- Returns the demand over all queues, and for each queue in the call its depth and its oldest wait in ms.

local MOST_TENANTS_READ = 1000
local now = now_ms()

local function oldest_wait(queue)
  local oldest = now
  for _, lane in ipairs(LANES) do
    for _, need in ipairs(redis.call('ZRANGE', needs_key(queue, lane), 0, -1)) do
      local group = group_of(queue, lane, need)
      for _, tenant in ipairs(redis.call('ZRANGE', tenants_key(group), 0, MOST_TENANTS_READ - 1)) do
        local id = redis.call('ZRANGE', line_key(group, tenant), 0, 0)[1]
        oldest = math.min(oldest, id and tonumber(redis.call('HGET', job_key(id), 'since')) or now)
      end
    end
  end
  return now - oldest
end

-- Jobs that wait or are leased. One that is due next week must not keep a GPU awake.
local demand = -redis.call('ZCOUNT', DELAYED, '(' .. now, '+inf')
for _, jobs in ipairs(redis.call('HVALS', BACKLOG)) do demand = demand + jobs end

for _, batch in ipairs(redis.call('ZRANGE', BATCHES, now, '+inf', 'BYSCORE')) do
  demand = demand + (redis.call('HGET', UNREAD, batch) or 0)
end

local queues = {}
for i, queue in ipairs(call.queues) do
  local inbox = 0
  for _, key in ipairs(inbox_keys(queue)) do inbox = inbox + redis.call('LLEN', key) end
  demand = demand + inbox
  queues[i] = {inbox + redis.call('LLEN', tally_key(queue)), oldest_wait(queue)}
end
return {demand, queues}
