-- push_message: adds a request to a gateway's store, or its reply, to a list that lapses if nobody reads it.

allow_oom()
redis.call('RPUSH', call.key, ARGV[call.message])
redis.call('EXPIRE', call.key, call.seconds)
