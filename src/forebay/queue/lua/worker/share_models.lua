-- share_models: remembers the models that a worker has seen offered. Returns all that any worker has ever seen.

allow_oom()
for _, model in ipairs(call.models) do redis.call('SADD', MODELS, model) end
return redis.call('SMEMBERS', MODELS)
