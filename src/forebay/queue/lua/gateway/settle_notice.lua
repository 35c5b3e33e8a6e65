-- settle_notice: a webhook is done with, or is to be tried again after `call.delay_ms`.

go_on_when_full()
if call.delay_ms then
  redis.call('ZADD', NOTICES, 'XX', now_ms() + call.delay_ms, call.notice)
else
  redis.call('ZREM', NOTICES, call.notice)
  redis.call('HDEL', NOTICE_TRIES, call.notice)
end
