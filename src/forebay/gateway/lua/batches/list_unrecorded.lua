-- list_unrecorded: reads a page of the batches after `call.after`. Returns its last id, and those whose record is
-- missing, or is behind because a gateway of format 1 has fed them.
-- uses: records

local ids, found = redis.call('ZRANGEBYLEX', list_key('*', 'batch_job'), '(' .. call.after, '+', 'LIMIT', 0, 200), {}
for _, id in ipairs(ids) do expect_record(batch_name(id)) end
for _, id in ipairs(ids) do
  local own = peek_record(batch_name(id))
  local item = own.total and not own.ended_at
    and redis.call('HMGET', item_key(id), 'total', 'lapses_at', 'completed', 'failed')
  local is_behind = item
    and (item[2] or own.total + own.completed + own.failed ~= (item[1] or 0) + (item[3] or 0) + (item[4] or 0))
  if (not own.total or is_behind) and is_shown(id, '*') then found[#found + 1] = shown(id) end
end
return {ids[#ids] or false, found}
