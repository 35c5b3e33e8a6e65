-- count: reads how many items of one kind a tenant has.
-- uses: items

return redis.call('ZCARD', list_key(call.tenant, call.kind))
