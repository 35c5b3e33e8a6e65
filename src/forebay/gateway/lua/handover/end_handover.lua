-- end_handover: collected -> hidden, and soon swept away.
-- uses: records

-- The command may hand the batch over again at once, and must not meet the sweep.
local SWEPT_AFTER_SECONDS = 60

allow_oom()
if not is_shown(call.id, '*') then return end
redis.call('HSET', item_key(call.id), 'is_hidden', 1)
set_lapse(call.id, now_s() + SWEPT_AFTER_SECONDS)
