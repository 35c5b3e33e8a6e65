-- pause: stops or resumes the claims from a queue. Returns 1 if that is a change.

allow_oom()
local changed = redis.call(call.is_paused and 'SADD' or 'SREM', PAUSED, call.queue)
redis.call('PUBLISH', WAKE, '*')
return changed
