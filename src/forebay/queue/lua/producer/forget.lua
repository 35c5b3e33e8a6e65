-- forget: removes jobs' results and dead letters and, unless a job is still to run, frees its key.
-- uses: dead_letters memory

local bytes = 0
for _, id in ipairs(call.ids) do
  bytes = bytes + (memory() and redis.call('STRLEN', result_key(id)) or 0)
  redis.call('DEL', result_key(id), trace_key(id), ended_key(id), segments_key(id), retry_key(id))
  drop_letter(id)
  if redis.call('EXISTS', job_key(id), v1_job_key(id)) == 0 then redis.call('DEL', digest_key(id)) end
end
note_forgotten(bytes)
