-- list_unrecorded: reads a page of the batches after `call.after`. Returns its last id, and those whose record is
-- missing, or is behind because a gateway of format 1 has fed them.
-- uses: records

local ids, found = redis.call('ZRANGEBYLEX', list_key('*', 'batch_job'), '(' .. call.after, '+', 'LIMIT', 0, 200), {}
for _, id in ipairs(ids) do
  local own = redis.call('HMGET', batch_key(id), 'total', 'ended_at', 'completed', 'failed')
  local item = own[1] and not own[2] and redis.call('HMGET', item_key(id), 'total', 'lapses_at', 'completed', 'failed')
  local is_behind = item and (item[2] or own[1] + own[3] + own[4] ~= (item[1] or 0) + (item[3] or 0) + (item[4] or 0))
  if (not own[1] or is_behind) and is_shown(id, '*') then found[#found + 1] = shown(id) end
end
return {ids[#ids] or false, found}
