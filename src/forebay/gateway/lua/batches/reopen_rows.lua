-- reopen_rows: starts the journal of a batch that is retried from the answers that it had, which ARGV[call.done] marks.
-- Returns nil to one who is not the owner.
-- uses: records

allow_oom()
if not is_owner() then return nil end
local key = item_key(call.id)
if redis.call('HDEL', key, 'is_retried') == 0 then return 1 end
redis.call('SET', done_key(call.id), ARGV[call.done])
call_for_all('RPUSH', journal_key(call.id), call.segments)
add_reader(redis.call('HGET', key, 'earlier_output'), -1)
redis.call('HDEL', key, 'output_file_id', 'earlier_output')
return 1
