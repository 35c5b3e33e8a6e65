-- cancel_batch: validating or in progress -> cancelling. Returns the batch as it is then, or nil.
-- uses: records

allow_oom()
if not is_shown(call.id, call.tenant) then return nil end
local status = redis.call('HGET', item_key(call.id), 'status')
if status == 'validating' or status == 'in_progress' then
  set_status(call.id, 'cancelling')
  if batch_of(call.id) then stop_batch(batch_of(call.id), 'cancelled') end
end
return shown(call.id)
