-- advance_batch: validating -> in_progress -> finalizing, while one that is cancelling stays so. Sets `call.fields`.
-- Returns the rows that are done and the journal's segments, or nil to one who is not the owner.
-- uses: records

allow_oom()
if not is_owner() then return nil end
local status = redis.call('HGET', item_key(call.id), 'status')
if status ~= 'cancelling' and status ~= 'finalizing' then set_status(call.id, call.status) end
for field, value in pairs(call.fields) do redis.call('HSET', item_key(call.id), field, value) end
if call.fields.total then batch_of(call.id).total = call.fields.total end
return {redis.call('GET', done_key(call.id)) or '', redis.call('LRANGE', journal_key(call.id), 0, -1)}
