-- settle_webhook: removes a webhook, or sets it to be tried again after `call.delay_ms`.

allow_oom()
if call.delay_ms then
  redis.call('ZADD', WEBHOOKS, 'XX', now_ms() + call.delay_ms, call.notice)
else
  redis.call('ZREM', WEBHOOKS, call.notice)
  redis.call('HDEL', WEBHOOK_TRIES, call.notice)
end
