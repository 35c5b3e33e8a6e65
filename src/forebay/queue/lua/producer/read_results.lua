-- read_results: reads the stored results of the first jobs of `call.ids`, until they come to `call.bytes`.
-- Each is the result, 0 if there is none, or 1 if it has expired.

local found, bytes = {}, 0
for i, id in ipairs(call.ids) do
  local stored = redis.call('GET', result_key(id))
  found[i] = stored or call.tells_expiry and has_expired(id) and 1 or 0
  bytes = bytes + (stored and #stored or 0)
  if bytes >= call.bytes then break end
end
return found
