-- end_batch: publishes a batch's files and gives it its last status. Returns nil to one who is not the owner.
-- uses: records

allow_oom()
if not is_owner() then return nil end
local id, key = call.id, item_key(call.id)
local tenant, input, status, expired = unpack(redis.call('HMGET', key, 'tenant', 'input', 'status', 'expired_rows'))

for field, file in pairs(call.files) do
  publish_file(file.id, file.bytes, file.facts, file.keep_seconds)
  redis.call('HSET', key, field, file.id)
end
if call.errors then redis.call('HSET', key, 'errors', call.errors) end
set_status(id,
  status == 'cancelling' and 'cancelled' or call.errors and 'failed' or expired and 'expired' or 'completed')
set_lapse(id, now_s() + call.keep_seconds)

redis.call('HDEL', key, 'owner', 'commits', 'rate', 'rate_at')
redis.call('UNLINK', done_key(id), segments_key(id))
redis.call('ZREM', OWNED, id)
count(FED, tenant, -1)
if redis.call('HINCRBY', item_key(input), 'readers', -1) == 0 then
  redis.call('ZADD', LAPSING, redis.call('HGET', item_key(input), 'lapses_at'), input)
end
if call.notice then redis.call('ZADD', WEBHOOKS, now_ms(), call.notice) end
return 1
