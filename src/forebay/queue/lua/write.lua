-- write: runs one of Celery's or kombu's own commands, which a worker needs even while Redis is full.

go_on_when_full()
return redis.call(unpack(call.command))
