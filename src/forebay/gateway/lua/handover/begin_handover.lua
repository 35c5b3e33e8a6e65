-- begin_handover: notes a command's batch before its jobs are stored, so that what a crash leaves is swept away.
-- uses: records

local WRITING_SECONDS = 86400

redis.call('DEL', item_key(call.id), segments_key(call.id))
redis.call('HSET', item_key(call.id), 'tenant', batch_of(call.id).tenant, 'kind', 'handed', 'is_hidden', 1)
set_lapse(call.id, now_s() + WRITING_SECONDS)
