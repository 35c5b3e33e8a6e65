-- status: reads what an operator wants to know. Its shape is that which `status.py` parses.
-- uses: reading memory

local now = now_ms()
local names = set_of(call.queues)
local paused = set_of(redis.call('SMEMBERS', PAUSED))
for queue in pairs(paused) do names[queue] = true end
for _, queue in ipairs(redis.call('HKEYS', BACKLOG)) do names[queue] = true end

local workers, running, suspects = {}, {}, 0
local deadlines = redis.call('ZRANGE', WORKERS, 0, -1, 'WITHSCORES')
for i = 1, #deadlines, 2 do
  local leases = redis.call('HKEYS', leases_key(deadlines[i]))
  for _, id in ipairs(leases) do
    local job = redis.call('HMGET', job_key(id), 'queue', 'need')
    if job[1] then
      running[job[1]] = (running[job[1]] or 0) + 1
      if string.find(job[2], '^suspect:') then suspects = suspects + 1 end
    end
  end
  workers[#workers + 1] = {deadlines[i], deadlines[i + 1] - now, #leases,
    redis.call('HGET', REPORTS, deadlines[i]) or ''}
end

local queues = {}
for queue in pairs(names) do
  local lines = {}
  each_line(queue, function(lane, tenant, line, need)
    local length = redis.call('ZCARD', line)
    lines[#lines + 1] = {lane, tenant, length, need}
    if string.find(line, line_key(group_of(queue, lane, 'suspect'), ''), 1, true) == 1 then
      suspects = suspects + length
    end
  end)
  queues[#queues + 1] = {queue, paused[queue] and 1 or 0, redis.call('HGET', BACKLOG, queue) or 0, inbox_length(queue),
    redis.call('LLEN', tally_key(queue)), running[queue] or 0, oldest_wait(queue), lines}
end

return {now, queues, workers, redis.call('HGETALL', STOCK), redis.call('HGETALL', TOTALS),
  redis.call('LRANGE', SAMPLES, 0, -1), suspects,
  redis.call('ZCOUNT', DEAD, '(' .. now - keeping().dead_seconds * 1000, '+inf'),
  memory() and {memory().used, memory().limit, redis.call('EXISTS', HOLDING)} or {}}
