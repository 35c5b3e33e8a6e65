-- list_rows: reads the ids of some jobs of a delay_many, in order from `call.start` on.

return redis.call('LRANGE', rows_key(call.id), call.start, call.start + 499)
