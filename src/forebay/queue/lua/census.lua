-- census: reads the unfinished jobs of one queue, and the number of living workers.

return {tonumber(redis.call('HGET', BACKLOG, call.queue)) or 0, redis.call('ZCOUNT', WORKERS, now_ms(), '+inf')}
