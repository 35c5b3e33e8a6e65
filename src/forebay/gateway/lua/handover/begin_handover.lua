-- begin_handover: notes a command's batch before its jobs are stored, so that what a crash leaves is swept away.
-- uses: records

local WRITING_SECONDS = 86400

-- It has results from an earlier handover, which stay until the command has recorded them.
if is_shown(call.id, '*') then return end
redis.call('HSET', item_key(call.id), 'tenant', batch_of(call.id).tenant, 'kind', 'handed', 'is_hidden', 1)
set_lapse(call.id, now_s() + WRITING_SECONDS)
