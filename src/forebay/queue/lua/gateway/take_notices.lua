-- take_notices: takes the webhooks that are due, each with its number of tries. They come again after `call.hold_ms`.

go_on_when_full()
local taken = {}
for _, notice in ipairs(redis.call('ZRANGE', NOTICES, '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, call.most)) do
  redis.call('ZADD', NOTICES, now_ms() + call.hold_ms, notice)
  taken[#taken + 1] = {notice, redis.call('HINCRBY', NOTICE_TRIES, notice, 1)}
end
return taken
