-- enqueue: new -> waiting or delayed. Returns 'accepted', 'duplicate' or 'conflict' for each job.
--
-- A full Redis refuses the call, unless a running job makes it: that job has to be able to end.

if call.from_a_job then go_on_when_full() end

local verdicts = {}
for i, job in ipairs(call.jobs) do
  local has_run = call.is_resent and redis.call('EXISTS', ended_key(job.id)) == 1
  verdicts[i] = has_run and 'duplicate' or admit(job)
end
wake_workers()
return verdicts
