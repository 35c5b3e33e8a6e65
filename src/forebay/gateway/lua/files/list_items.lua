-- list_items: reads up to `call.limit` of a tenant's items after `call.after`, which need not exist any more.
-- uses: records

local key, items, after = list_key(call.tenant, call.kind), {}, call.after
while #items < call.limit do
  local from, to = after and '(' .. after or call.is_newest_first and '+' or '-', call.is_newest_first and '-' or '+'
  local ids = redis.call(call.is_newest_first and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX', key, from, to,
    'LIMIT', 0, call.limit - #items)
  if not ids[1] then break end
  for _, id in ipairs(ids) do
    if is_shown(id, call.tenant) then items[#items + 1] = shown(id) end
  end
  after = ids[#ids]
end
return items
