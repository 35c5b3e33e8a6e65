-- list_results: reads the name in the store, and the size, of each object with a batch's results of `call.kind`.
-- uses: records

local file = redis.call('HGET', item_key(call.id), call.kind .. '_file_id')
if file then return {{'files/' .. file, tonumber(redis.call('HGET', item_key(file), 'bytes')) or 1}} end
local objects = {}
for _, name in ipairs(redis.call('LRANGE', journal_key(call.id), 0, -1)) do
  local size = string.match(name, '%-(%d+)%.' .. call.kind .. '$')
  if size then objects[#objects + 1] = {'journals/' .. call.id .. '/' .. name, tonumber(size)} end
end
return objects
