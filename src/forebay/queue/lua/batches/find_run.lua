-- find_run: reads the id of the latest batch of a command's input and output, or of its output alone, or nil.

return redis.call('GET', run_key(call.run))
