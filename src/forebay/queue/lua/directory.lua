-- directory: stores the fleet's ready servers, and declares the models of its endpoints.

go_on_when_full()
for _, model in ipairs(call.models) do redis.call('SADD', MODELS, model) end
redis.call('SET', DIRECTORY, call.listing)
return 1
