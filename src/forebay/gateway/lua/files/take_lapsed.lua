-- take_lapsed: takes the items whose content is to be removed. They come again after a while unless they are dropped.
-- uses: records

local MOST, AGAIN_SECONDS = 100, 60

allow_oom()
local taken = {}
for _, id in ipairs(redis.call('ZRANGE', LAPSING, '-inf', now_s(), 'BYSCORE', 'LIMIT', 0, MOST)) do
  if tonumber(redis.call('HGET', item_key(id), 'readers') or 0) > 0 then
    -- The last batch to read it puts it back.
    redis.call('ZREM', LAPSING, id)
  else
    redis.call('ZADD', LAPSING, now_s() + AGAIN_SECONDS, id)
    taken[#taken + 1] = id
  end
end
return taken
