-- Ends every script, whose text has become the function `script`.
--
-- Redis undoes nothing when a script fails, so what is cached is written then too, to match the changes that were made.

local has_run, reply = pcall(script)
local failure = not has_run and reply
local function attempt(step, ...)
  local is_done, cause = pcall(step, ...)
  failure = failure or (not is_done and cause)
end
take_last_steps(attempt)
write_counters(attempt)
attempt(write_records)
if not failure then return reply end
redis.pcall('SET', IN_DOUBT, 1, 'EX', 86400)
return redis.error_reply('SCRIPTFAILED ' .. tostring(type(failure) == 'table' and failure.err or failure))
