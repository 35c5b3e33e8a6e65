-- settle_response: notes that `call.objects` in the store have parts of a response, which Redis then lets go of.
-- Returns nil if the response has gone meanwhile, so that nothing would ever remove them.
-- uses: records

allow_oom()
local id, key = call.id, item_key(call.id)
if not is_shown(id, '*') then
  redis.call('ZREM', UNSETTLED, id)
  return nil
end
for name, object in pairs(call.objects) do
  redis.call('HSETNX', key, 'object:' .. name, object)
  release_part(id, name)
end
-- The end of a job that is in the queue puts it back.
local is_in_order = redis.call('HEXISTS', key, 'part:response') == 1 or redis.call('EXISTS', job_key(id)) == 1
if is_in_order and redis.call('EXISTS', held_parts_key(id)) == 0 then redis.call('ZREM', UNSETTLED, id) end
return 1
