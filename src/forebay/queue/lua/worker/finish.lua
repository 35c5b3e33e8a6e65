-- finish: commits what has become of a worker's jobs and permits. Returns the tokens that the fence turned away.
-- uses: finishing

local fenced = finish()
take_step()
wake_workers(call.worker)
return fenced
