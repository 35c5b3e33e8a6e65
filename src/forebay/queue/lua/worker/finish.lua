-- finish: commits what has become of a worker's jobs and permits. Returns the tokens that the fence turned away.
-- uses: finishing

allow_oom()
take_step()
local fenced = finish()
wake_workers(call.worker)
return fenced
