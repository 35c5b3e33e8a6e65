-- read_batches: reads the batches in `call.ids`, or else a page of the newest. Returns the time, the number of the
-- entry to go on from or nil, and for each its id, its record, whether its tenant is paused, and its report if wanted.

local ids, goes_on = call.ids, false
if not ids then
  local index = call.only_open and OPEN_BATCHES or call.tenant and batches_key(call.tenant) or BATCHES
  local rank = call.after and redis.call('ZREVRANK', index, call.after)
  -- The batch to go on from may have ended meanwhile.
  local start = rank and rank + 1 or not call.after and call.start
    or redis.call('ZCOUNT', index, '(' .. (redis.call('ZSCORE', BATCHES, call.after) or 0), '+inf')
  ids = redis.call('ZRANGE', index, start, start + call.count - 1, 'REV')
  goes_on = #ids == call.count and start + call.count
end

local function is_wanted(id, fields)
  local has_failed = (fields.failed or 0) > 0 or fields.stop == 'failed' or fields.stop == 'expired'
  local facts = fields.facts and (has_failed or not call.only_failed) and cjson.decode(fields.facts)
  return facts and facts.tenant == (call.tenant or facts.tenant) and facts.name == (call.name or facts.name)
    and (not call.search or string.find(string.lower(facts.name) .. ' ' .. id, call.search, 1, true)) and facts
end

for _, id in ipairs(ids) do expect_record(batch_name(id)) end
local found = {}
for _, id in ipairs(ids) do
  local fields, flat = peek_record(batch_name(id)), {}
  local facts = is_wanted(id, fields)
  if facts then
    for name, value in pairs(fields) do
      append(flat, name, type(value) == 'number' and string.format(value % 1 == 0 and '%d' or '%.17g', value) or value)
    end
    found[#found + 1] = {id, flat, terms_of(facts.tenant).is_paused and 1 or 0,
      call.with_report and redis.call('HGETALL', report_key(id)) or {}}
  end
end
return {now_ms(), goes_on, found}
