-- hand_over: a command's batch -> the gateways'. Returns nil if it has been stopped meanwhile.
-- uses: records

allow_oom()
local batch, key = batch_of(call.id), item_key(call.id)
if not batch or batch.stop then return nil end
if batch.feeder == 'gateway' then return 1 end
redis.call('DEL', key, journal_key(call.id))
redis.call('ZREM', LAPSING, call.id)
redis.call('HSET', key, 'tenant', batch.tenant, 'kind', 'handed', 'status', 'in_progress', 'upload', call.upload,
  'total', call.rows, 'input_bytes', call.bytes)
batch.was_in_time = nil
offer(batch)
wake_workers()
return 1
