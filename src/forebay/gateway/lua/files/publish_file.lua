-- publish_file: written -> listed. Returns the file, or nil if it does not fit in `call.most_bytes` beside the others.
-- uses: records

allow_oom()
local tenant = redis.call('HGET', item_key(call.id), 'tenant')
if tenant then redis.call('HDEL', uploads_key(tenant), call.id) end
if not tenant or call.most_bytes and counted(STORED, tenant) + call.bytes > call.most_bytes then return nil end
publish_file(call.id, call.bytes, call.facts, call.keep_seconds)
return shown(call.id)
