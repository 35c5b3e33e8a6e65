-- drop_item: forgets an item whose content has been removed.
-- uses: records

allow_oom()
local tenant, bytes = unpack(redis.call('HMGET', item_key(call.id), 'tenant', 'bytes'))
if tenant then unlist(call.id) end
if bytes then count(STORED, tenant, -bytes) end
for _, name in ipairs(redis.call('HKEYS', held_parts_key(call.id))) do release_part(call.id, name) end
redis.call('DEL', item_key(call.id), journal_key(call.id))
redis.call('ZREM', LAPSING, call.id)
