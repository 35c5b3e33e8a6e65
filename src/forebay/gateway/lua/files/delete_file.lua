-- delete_file: listed or half written -> hidden and lapsed. Returns 1 if no batch reads it, so that it can go at once.
-- uses: records

allow_oom()
if redis.call('EXISTS', item_key(call.id)) == 0 then return 0 end
unlist(call.id)
redis.call('HSET', item_key(call.id), 'is_hidden', 1)
set_lapse(call.id, now_s())
return tonumber(redis.call('HGET', item_key(call.id), 'readers') or 0) == 0 and 1 or 0
