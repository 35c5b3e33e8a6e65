-- retry_dead_letter: dead -> waiting, as a new job, since the old outcome stands. Returns nil if the letter is gone.
-- uses: dead_letters

if not redis.call('ZSCORE', DEAD, call.id) then return nil end
-- First, so that a full Redis refuses the job while the letter is still there.
admit(call.job)
drop_letter(call.id)
wake_workers()
return 1
