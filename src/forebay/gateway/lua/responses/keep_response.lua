-- keep_response: adds parts to a response, which with `call.tenant` is a new one. Returns 'kept', also if they were there
-- already, 'gone' if it has been deleted, or 'full' if the parts have to be put in the store first.
-- uses: records

local MOST_HELD_BYTES, HOLD_MS, WRITING_SECONDS, ENQUEUE_MS = 64 * 2 ^ 20, 10000, 86400, 300000

allow_oom()
local id, key = call.id, item_key(call.id)
if call.tenant and redis.call('HSETNX', key, 'tenant', call.tenant) == 1 then
  redis.call('HSET', key, 'kind', 'response', 'is_hidden', 1)
  set_lapse(id, now_s() + WRITING_SECONDS)
end
local tenant, is_there = unpack(redis.call('HMGET', key, 'tenant', 'part:' .. call.parts[1].name))
if not (call.tenant or is_shown(id, '*')) then return 'gone' end
if is_there then return 'kept' end
local is_held = not call.parts[1].object
if is_held and not (call.parts[1].blob and counted(HELD_PARTS, 'bytes') + call.bytes <= MOST_HELD_BYTES) then
  return 'full'
end

for _, part in ipairs(call.parts) do
  redis.call('HSET', key, 'part:' .. part.name, part.bytes, 'size:' .. part.name, part.size)
  if is_held then
    redis.call('HSET', held_parts_key(id), part.name, ARGV[part.blob])
  else
    redis.call('HSET', key, 'object:' .. part.name, part.object)
  end
end
redis.call('HINCRBY', key, 'bytes', call.bytes)
redis.call('HDEL', key, 'is_hidden')
count(STORED, tenant, call.bytes)
if is_held then count(HELD_PARTS, 'bytes', call.bytes) end

if redis.call('HEXISTS', key, 'part:response') == 0 then
  -- It waits for its job, however long. If its gateway dies before that is in the queue, it is found to have none.
  redis.call('HSET', key, 'due_ms', now_ms() + ENQUEUE_MS)
  redis.call('HDEL', key, 'lapses_at')
  redis.call('ZREM', LAPSING, id)
else
  local list = list_key(tenant, 'response')
  redis.call('HDEL', key, 'due_ms')
  set_lapse(id, now_s() + call.keep_seconds)
  redis.call('ZADD', list, now_ms(), id)
  if redis.call('ZCARD', list) > call.most_items then set_lapse(redis.call('ZPOPMIN', list)[1], now_s()) end
end
-- A conversation's next turn often comes at once, and finds it here.
redis.call('ZADD', UNSETTLED, now_ms() + HOLD_MS, id)
return 'kept'
