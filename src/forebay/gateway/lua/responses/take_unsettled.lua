-- take_unsettled: takes the responses whose job has ended, or whose parts are due to go to the store. They come again
-- after a while unless they are settled.
-- uses: records

local AGAIN_MS = 30000

allow_oom()
local ids = redis.call('ZRANGE', UNSETTLED, '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, call.most)
for _, id in ipairs(ids) do redis.call('ZADD', UNSETTLED, now_ms() + AGAIN_MS, id) end
return ids
