-- list_unrecorded: reads a page of the batches after `call.after`. Returns its last id, and those that have no record.
-- uses: records

local ids, found = redis.call('ZRANGEBYLEX', list_key('*', 'batch_job'), '(' .. call.after, '+', 'LIMIT', 0, 200), {}
for _, id in ipairs(ids) do
  if redis.call('EXISTS', batch_key(id)) == 0 and is_shown(id, '*') then found[#found + 1] = shown(id) end
end
return {ids[#ids] or false, found}
