-- note_live_demand: notes how many live requests a gateway has. The note lapses if the gateway dies.

allow_oom()
redis.call('HSET', LIVE, call.gateway, cjson.encode({call.requests, now_ms() + call.hold_ms}))
redis.call('PEXPIRE', LIVE, call.hold_ms)
local notes = redis.call('HGETALL', LIVE)
for i = 1, #notes, 2 do
  local requests, lapses_at = unpack(cjson.decode(notes[i + 1]))
  if requests == 0 or lapses_at < now_ms() then redis.call('HDEL', LIVE, notes[i]) end
end
