-- publish_servers: stores the fleet's ready servers, and declares the models of its endpoints.

allow_oom()
for _, model in ipairs(call.models) do redis.call('SADD', MODELS, model) end
redis.call('SET', DIRECTORY, call.listing)
return 1
