-- may_name_model: reads whether a new job may name `call.model`: a server has had it, or few models have jobs waiting.

return (redis.call('SISMEMBER', MODELS, call.model) == 1 or #select(2, counts_in(DEPTHS)) / 2 < call.most) and 1 or 0
