-- status: reads what an operator wants to know. Its shape is that which `status.py` parses.
-- With `call.is_brief` it leaves out what waits and what runs, and is quick however much that is.
-- uses: reading memory

local now = now_ms()
local names = set_of(call.queues)
local paused = set_of(redis.call('SMEMBERS', PAUSED))
for queue in pairs(paused) do names[queue] = true end
for queue in pairs((counts_in(BACKLOG))) do names[queue] = true end
for _, queue in ipairs(redis.call('HKEYS', V1_BACKLOG)) do names[queue] = true end

-- A tenant's jobs that are in no line either run or are delayed.
local workers, running, running_of, in_no_line, suspects = {}, {}, {}, {}, 0
local deadlines = redis.call('ZRANGE', WORKERS, 0, -1, 'WITHSCORES')
for i = 1, #deadlines, 2 do
  local leases = redis.call('HKEYS', leases_key(deadlines[i]))
  if not call.is_brief then read_jobs(leases) end
  for _, id in ipairs(call.is_brief and {} or leases) do
    local job = job_of(id)
    if job then
      add(running, job.queue, 1)
      add(running_of, job.tenant, 1)
      if string.find(job.need, '^suspect:') then suspects = suspects + 1 end
    end
  end
  workers[#workers + 1] = {deadlines[i], deadlines[i + 1] - now, #leases,
    redis.call('HGET', REPORTS, deadlines[i]) or ''}
end

local backlogs, queued, unsent = {}, {}, {}
if not call.is_brief then
  each_backlog(function(place, length, is_held, is_unsent)
    if place.queue == '' then return end
    names[place.queue], backlogs[place.queue] = true, backlogs[place.queue] or {}
    add(backlogs[place.queue], table.concat({is_held and 1 or 0, place.lane, place.tenant, place.need}, ':'), length)
    add(is_unsent and unsent or queued, place.queue, length)
    if not is_unsent then add(in_no_line, place.tenant, -length) end
    if string.find(place.need, '^suspect:') then suspects = suspects + length end
  end)
  for flow, jobs in pairs((counts_in(FLOWS))) do add(in_no_line, string.match(flow, '[^:]*$'), jobs) end
end

local queues = {}
for queue in pairs(names) do
  queues[#queues + 1] = {queue, paused[queue] and 1 or 0, counted(BACKLOG, queue), inbox_length(queue),
    queued[queue] or 0, unsent[queue] or 0, running[queue] or 0, call.is_brief and 0 or oldest_wait(queue),
    cjson.encode(backlogs[queue] or {})}
end

return {now, queues, workers, select(2, counts_in(STOCK)), redis.call('HGETALL', TOTALS),
  redis.call('LRANGE', SAMPLES, 0, -1), suspects,
  redis.call('ZCOUNT', DEAD, '(' .. now - keeping().dead_seconds * 1000, '+inf'),
  memory() and {memory().used, memory().limit, redis.call('EXISTS', HOLDING)} or {},
  cjson.encode({running_of, in_no_line})}
