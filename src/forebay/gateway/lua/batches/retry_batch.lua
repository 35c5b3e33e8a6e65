-- retry_batch: ended -> in progress, with its failed rows to do again. Returns how many they are, or why it cannot be.
-- uses: records

local id, key, batch = call.id, item_key(call.id), batch_of(call.id)
local kind, input, output, failed, facts = unpack(redis.call('HMGET', key, 'kind', 'input', 'output_file_id', 'failed',
  'facts'))
if not (batch and batch.ended_at) then return 'open' end
if tonumber(failed or 0) == 0 then return 0 end
if not is_shown(id, '*') or (input and not is_shown(input, '*')) then return 'no_input' end
if output and not is_shown(output, '*') then return 'no_output' end
if call.most_bytes and counted(STORED, batch.tenant) > call.most_bytes then return 'over_quota' end

allow_oom()
add_reader(input, 1)
add_reader(output, 1)
if output then redis.call('HSET', key, 'earlier_output', output) end
redis.call('HSET', key, 'status', 'in_progress', 'is_retried', 1, 'failed', 0)
redis.call('HDEL', key, 'error_file_id', 'expired_rows', 'cancelled_rows', 'errors', 'lapses_at', 'finalizing_at',
  'completed_at', 'expired_at', 'cancelling_at', 'cancelled_at', 'failed_at')
redis.call('ZREM', LAPSING, id)
local segments = redis.call('LRANGE', journal_key(id), 0, -1)
redis.call('DEL', journal_key(id))
for _, name in ipairs(segments) do
  if string.find(name, 'output$') then redis.call('RPUSH', journal_key(id), name) end
end

batch.failed = batch.failed - failed
store_failures(batch, {}, true)
reopen_batch(batch)
if kind ~= 'handed' then
  local number, unit = string.match(facts, '"completion_window": "(%d+)(%a)"')
  set_deadline(batch, now_ms() + 1000 * number * ({s = 1, m = 60, h = 3600, d = 86400})[unit])
end
offer(batch)
return tonumber(failed)
