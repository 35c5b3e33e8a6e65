-- forget: removes a job's result and, unless the job is still to run, frees its key.

redis.call('DEL', result_key(call.id))
if redis.call('EXISTS', job_key(call.id)) == 0 then redis.call('DEL', digest_key(call.id)) end
