-- count_items: reads how many items of one kind a tenant has.
-- uses: records

return redis.call('ZCARD', list_key(call.tenant, call.kind))
