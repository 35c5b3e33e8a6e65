-- reserve_upload: counts `call.bytes` of an upload that is under way against its tenant's quota, or with 0 no longer.
-- Returns nil if it does not fit beside the tenant's files and other uploads.
-- uses: records

allow_oom()
local key, others = uploads_key(call.tenant), 0
redis.call('HDEL', key, call.id)
if call.bytes == 0 then return 1 end
local uploads = redis.call('HGETALL', key)
for i = 1, #uploads, 2 do
  local bytes, lapses_at = unpack(cjson.decode(uploads[i + 1]))
  if lapses_at > now_s() then others = others + bytes else redis.call('HDEL', key, uploads[i]) end
end
if counted(STORED, call.tenant) + others + call.bytes > call.most_bytes then return nil end
redis.call('HSET', key, call.id, cjson.encode({call.bytes, now_s() + call.hold_seconds}))
redis.call('EXPIRE', key, call.hold_seconds)
return 1
