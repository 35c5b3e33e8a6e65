-- write_when_full: runs one of Celery's or kombu's own commands, which a worker needs even while Redis is full.

allow_oom()
return redis.call(unpack(call.command))
