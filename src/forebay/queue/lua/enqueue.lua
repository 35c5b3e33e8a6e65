-- enqueue: new -> waiting or delayed. Returns 'accepted', 'duplicate' or 'conflict' for each job.

local verdicts = {}
for i, job in ipairs(call.jobs) do verdicts[i] = admit(job) end
wake_workers()
return verdicts
