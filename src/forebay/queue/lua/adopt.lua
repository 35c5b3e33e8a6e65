-- adopt: Celery's list -> waiting, delayed or refused. Returns how many entries were taken.
--
-- The worker has read and described the oldest entries. One is popped only while it is still the oldest,
-- so two workers cannot both take it, and a crash at any moment leaves it in one place or the other.

local KEPT_REFUSALS = 1000

local taken = 0
for _, entry in ipairs(call.entries) do
  if redis.call('LINDEX', call.inbox, -1) == ARGV[entry.raw] then
    if entry.job then
      admit(entry.job)
    else
      redis.call('LPUSH', REFUSED, ARGV[entry.raw])
      redis.call('LTRIM', REFUSED, 0, KEPT_REFUSALS - 1)
      -- Without an outcome the sender's get() would hang.
      if entry.id and redis.call('EXISTS', job_key(entry.id)) == 0 then
        store_result(entry.id, ARGV[entry.outcome], call.ttl)
      end
    end
    redis.call('RPOP', call.inbox)
    taken = taken + 1
  end
end
wake_workers()
return taken
