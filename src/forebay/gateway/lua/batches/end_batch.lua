-- end_batch: publishes a batch's files and gives it its last status. Returns nil to one who is not the owner.
-- uses: records

allow_oom()
if not is_owner() then return nil end
local id, key = call.id, item_key(call.id)
local kind, input, status, expired = unpack(redis.call('HMGET', key, 'kind', 'input', 'status', 'expired_rows'))
local batch = batch_of(id)

for field, file in pairs(call.files) do
  publish_file(file.id, file.bytes, file.facts, file.keep_seconds)
  redis.call('HSET', key, field, file.id)
end
if call.errors then redis.call('HSET', key, 'errors', call.errors) end
status = (status == 'cancelling' or (batch.stop == 'cancelled' and status ~= 'finalizing')) and 'cancelled'
  or call.errors and 'failed' or expired and 'expired' or 'completed'
set_status(id, status)
set_lapse(id, now_s() + call.keep_seconds)
store_failures(batch, call.failures)
batch.stop, batch.keep_ms = status ~= 'completed' and status or nil, 1000 * call.keep_seconds
close_batch(batch)

if redis.call('HDEL', key, 'is_retried') == 1 then add_reader(redis.call('HGET', key, 'earlier_output'), -1) end
redis.call('HDEL', key, 'owner', 'commits', 'earlier_output')
redis.call('UNLINK', done_key(id))
-- The command that has handed a batch over collects its segments.
if kind ~= 'handed' then redis.call('UNLINK', journal_key(id)) end
redis.call('ZREM', OWNED, id)
add_reader(input, -1)
if call.notice then redis.call('ZADD', WEBHOOKS, now_ms(), call.notice) end
return 1
