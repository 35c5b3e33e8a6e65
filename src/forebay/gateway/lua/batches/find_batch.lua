-- find_batch: reads the batch that the same request has made already, or nil.
-- uses: records

local made = redis.call('GET', made_key(call.digest))
return made and is_shown(made, call.tenant) and shown(made) or nil
