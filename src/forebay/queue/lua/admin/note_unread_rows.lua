-- note_unread_rows: notes how many rows a batch has yet to enqueue. The note lapses if its feeder dies.

allow_oom()
local now = now_ms()
redis.call('HSET', UNREAD, call.batch, call.rows)
redis.call('ZADD', BATCHES, call.rows > 0 and now + call.hold_ms or 0, call.batch)
for _, batch in ipairs(redis.call('ZRANGE', BATCHES, '-inf', now, 'BYSCORE')) do
  redis.call('ZREM', BATCHES, batch)
  redis.call('HDEL', UNREAD, batch)
end
