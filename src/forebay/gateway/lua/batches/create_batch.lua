-- create_batch: new -> unstarted. Returns the batch, or nil if the tenant has no such file.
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
redis.call('HINCRBY', item_key(call.input), 'readers', 1)
for _, key in ipairs({list_key(call.tenant, 'batch_job'), list_key('*', 'batch_job'),
    list_key(call.tenant, 'unstarted')}) do
  redis.call('ZADD', key, 0, id)
end
redis.call('ZADD', UNSTARTED, expires_at, id)
count(IN_LINE, call.tenant, 1)
redis.call('SET', made_key(call.digest), id, 'EX', call.remember_seconds)
return shown(id)
