-- adopt: Celery's list -> waiting, delayed or dead. Returns the places in the call of the entries that were taken.
--
-- The worker has read and described the oldest entries. One is popped only while it is still the oldest,
-- so two workers cannot both take it, and a crash at any moment leaves it in one place or the other.
-- uses: dead_letters end_unrun capacity

allow_oom()

local function refuse(entry, raw)
  -- Without an outcome the sender's get() would hang. A job that has the same id keeps its own.
  local has_own_id = entry.id and not job_of(entry.id)
  if has_own_id and entry.to_followers then admit(entry.to_followers) end
  if has_own_id then store_result(entry.id, ARGV[entry.outcome]) end
  local facts = {queue = call.queue, attempts = 0, deaths = 0, error = ARGV[entry.error]}
  add_letter(has_own_id and entry.id or entry.name, facts, raw)
  count(TOTALS, 'failure', 1)
end

local function refusal_of(job, lane) return refusal_for_capacity({arrival_of(job, lane)}) end

-- Admits one entry. Its sender has gone on, so a refusal for capacity becomes its outcome.
local function adopt(job)
  local reason = string.match(admit(job, refusal_of), '^%a+: (.*)')
  if not reason then return end
  if job.followers then
    job.need, job.delay_ms = 'settled:unadmitted', 0
    admit(job)
  end
  store_end_reason(job.id, 'unadmitted', reason)
  count(TOTALS, 'failure', 1)
end

local taken = {}
for place, entry in ipairs(call.entries) do
  local raw, seen = redis.call('LINDEX', call.inbox, -1), ARGV[entry.raw]
  if raw and #raw == entry.size and (raw == seen or string.sub(raw, -#seen) == seen) then
    if entry.job then adopt(entry.job) else refuse(entry, raw) end
    redis.call('RPOP', call.inbox)
    taken[#taken + 1] = place - 1
  end
end
line_up()
wake_workers()
return taken
