-- peek_inbox: reads the oldest entries of an inbox, as their size and their text. Of one that is over
-- `call.largest` it gives only the end, where Celery puts the id, so that no worker has to parse it.

local MOST, TAIL = 64, 16384
local entries, bytes = {}, 0
while #entries < MOST and bytes < call.largest do
  local raw = redis.call('LINDEX', call.inbox, -#entries - 1)
  if not raw then break end
  bytes = bytes + #raw
  entries[#entries + 1] = {#raw, #raw > call.largest and string.sub(raw, -TAIL) or raw}
end
return entries
