-- list_dead_letters: returns a mark that changes with the dead letters, and unless that is `call.mark` the id and the
-- time of each, newest first.

local oldest = '(' .. now_ms() - keeping().dead_seconds * 1000
local newest = redis.call('ZRANGE', DEAD, 0, 0, 'REV', 'WITHSCORES')
local mark = table.concat({redis.call('ZCOUNT', DEAD, oldest, '+inf'), redis.call('GET', DEAD_BYTES) or 0, newest[2]}, ':')
return {mark, mark ~= call.mark and redis.call('ZRANGE', DEAD, '+inf', oldest, 'BYSCORE', 'REV', 'WITHSCORES')}
