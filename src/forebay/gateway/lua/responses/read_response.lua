-- read_response: reads one of a tenant's responses, or nil. It comes with whether its job is in the queue, and with
-- those of `call.parts` that Redis has.
-- uses: records

if not is_shown(call.id, call.tenant) then return nil end
local held = call.parts[1] and redis.call('HMGET', held_parts_key(call.id), unpack(call.parts)) or {}
return {shown(call.id), is_queued(call.id) and 1 or 0, held}
