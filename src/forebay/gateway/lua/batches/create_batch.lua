-- create_batch: new -> validating. Returns the batch, or nil if the tenant has no such file.
-- With `call.may_be_made` it returns the batch that the same request has made already, if there is one.
-- uses: records

local made = call.may_be_made and redis.call('GET', made_key(call.digest))
if made and is_shown(made, call.tenant) then return shown(made) end
if not is_shown(call.input, call.tenant) then return nil end

local id, expires_at = new_id('batch_'), now_s() + call.window_seconds
redis.call('HSET', item_key(id), 'tenant', call.tenant, 'kind', 'batch_job', 'facts', call.facts, 'input', call.input,
  'created_at', now_s(), 'expires_at', expires_at, 'status', 'validating', 'sender', call.sender,
  'input_bytes', redis.call('HGET', item_key(call.input), 'bytes'),
  'input_facts', redis.call('HGET', item_key(call.input), 'facts'))
add_reader(call.input, 1)
for _, tenant in ipairs({call.tenant, '*'}) do redis.call('ZADD', list_key(tenant, 'batch_job'), 0, id) end
local batch = make_batch(id, call.terms)
batch.expires = 1
local earlier = batch_of(call.mends)
if earlier and earlier.tenant == call.tenant then
  batch.mends, earlier.mended_by = call.mends, earlier.mended_by and earlier.mended_by .. ',' .. id or id
end
if call.messages then
  -- The gateway has written its file, which so needs no check.
  set_status(id, 'in_progress')
  redis.call('HSET', item_key(id), 'is_messages', 1, 'total', call.messages.total, 'model', call.messages.model)
  redis.call('ZADD', list_key(call.tenant, 'message_batch'), 0, id)
  batch.total = call.messages.total
end
set_deadline(batch, now_ms() + 1000 * call.window_seconds)
offer(batch)
redis.call('SET', made_key(call.digest), id, 'EX', call.remember_seconds)
return shown(id)
