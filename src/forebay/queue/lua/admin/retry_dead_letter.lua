-- retry_dead_letter: dead -> waiting, as a new job, since the old outcome stands. Returns nil if the letter is gone.
-- uses: dead_letters

-- Longer than the new job may wait.
local WAITING_SECONDS = 30 * 86400

if not redis.call('ZSCORE', DEAD, call.id) then return nil end
local facts = cjson.decode(redis.call('HGET', DEAD_FACTS, call.id))
local batch = batch_of(facts.batch)
-- A feeder has its own journal, in which the row has failed. A batch that is stopping would take the job out again.
if batch and (batch.feeder or (batch.stop and not batch.ended_at)) then batch = nil end
call.job.batch = batch and batch.id
-- First, so that a full Redis refuses the job while the letter is still there.
admit(call.job)
line_up()
drop_letter(call.id)
redis.call('SET', retry_key(call.id), call.job.id)
if result_ttl() > 0 then redis.call('EXPIRE', retry_key(call.id), result_ttl() + WAITING_SECONDS) end
if batch then
  batch.failed = batch.failed - 1
  count(report_key(batch.id), 'failed:' .. facts.cause, -1)
  batch.earlier_stop = batch.stop or batch.earlier_stop
  reopen_batch(batch)
end
wake_workers()
return 1
