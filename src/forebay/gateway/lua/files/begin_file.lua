-- begin_file: notes a file before it is written, so that what a crash leaves of it is swept away.
-- Returns its id, and the size of the tenant's files.
-- uses: records

local WRITING_SECONDS = 86400

if call.kind ~= 'batch' then allow_oom() end
local id = new_id('file-')
redis.call('HSET', item_key(id), 'tenant', call.tenant, 'kind', call.kind, 'is_hidden', 1)
set_lapse(id, now_s() + WRITING_SECONDS)
return {id, counted(STORED, call.tenant)}
