-- take_webhooks: takes the webhooks that are due, each with its number of tries. They come again after `call.hold_ms`.

allow_oom()
local taken = {}
for _, notice in ipairs(redis.call('ZRANGE', WEBHOOKS, '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, call.most)) do
  redis.call('ZADD', WEBHOOKS, now_ms() + call.hold_ms, notice)
  taken[#taken + 1] = {notice, redis.call('HINCRBY', WEBHOOK_TRIES, notice, 1)}
end
return taken
