-- may_name_model: reads whether a new job may name `call.model`: a server has had it, or few models have jobs waiting.

return (redis.call('SISMEMBER', MODELS, call.model) == 1 or redis.call('HLEN', DEPTHS) < call.most) and 1 or 0
