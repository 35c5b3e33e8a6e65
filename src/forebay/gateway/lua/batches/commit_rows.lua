-- commit_rows: makes segments that have been written part of the journal. Returns nil to one who is not the owner.
-- `call.number` is new with each commit of an owner, so a call that is sent twice counts once.
-- uses: records

allow_oom()
if not is_owner() then return nil end
local key, commit = item_key(call.id), call.owner .. ':' .. call.number
if redis.call('HGET', key, 'commits') == commit then return 1 end
redis.call('HSET', key, 'commits', commit)
for _, row in ipairs(call.rows) do redis.call('SETBIT', done_key(call.id), row, 1) end
for _, name in ipairs(call.segments) do redis.call('RPUSH', journal_key(call.id), name) end
for field, amount in pairs(call.counts) do redis.call('HINCRBY', key, field, amount) end
local batch = batch_of(call.id)
for _, field in ipairs({'completed', 'failed'}) do add(batch, field, call.counts[field] or 0) end
note_savings(batch, tonumber(call.counts.saved or 0), call.jobs_a_row)
store_failures(batch, call.failures)
return 1
