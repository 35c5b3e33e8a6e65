-- Ends every script, whose text has become the function `script`.

local reply = script()
update_tallies()
for kind, by in pairs(new_totals) do redis.call('HINCRBY', TOTALS, kind, by) end
return reply
