-- release_batch: the owner lets go, and after `call.delay_ms` any gateway may take the batch.
-- uses: records

allow_oom()
if not is_owner() then return end
redis.call('HDEL', item_key(call.id), 'owner')
redis.call('ZADD', OWNED, now_ms() + call.delay_ms, call.id)
