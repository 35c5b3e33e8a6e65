-- read_dead_letters: reads dead letters, as id, time, facts and, if asked for, message.
-- Those in `call.ids`, or else `call.count` of them from `call.start` on, newest first.

local letters = {}
for _, id in ipairs(call.ids or redis.call('ZRANGE', DEAD, call.start, call.start + call.count - 1, 'REV')) do
  local at = redis.call('ZSCORE', DEAD, id)
  if at and at + keeping().dead_seconds * 1000 > now_ms() then
    local message = call.with_message and redis.call('HGET', DEAD_MESSAGES, id) or ''
    letters[#letters + 1] = {id, at, redis.call('HGET', DEAD_FACTS, id), message}
  end
end
return letters
