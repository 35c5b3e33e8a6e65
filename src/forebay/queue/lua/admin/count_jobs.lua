-- count_jobs: reads the unfinished jobs of one queue, and the number of living workers.

local workers = 0
for _, name in ipairs(redis.call('ZRANGE', WORKERS, now_ms(), '+inf', 'BYSCORE')) do
  if not string.find(name, '^gateway%-') then workers = workers + 1 end
end
return {counted(BACKLOG, call.queue) + counted(V1_BACKLOG, call.queue), workers}
