-- rate_limit: counts a request against its tenant's rates, unless one of them is used up. A limit of 0 is none.
-- With `call.is_refund` it takes the tokens of a request that never ran out again.
-- Returns the rate that is used up or '', the ms until it has room, and the requests and tokens that are left.
-- uses: usage

allow_oom()
local bucket, refusal, wait_ms = bucket_of(call.tenant), '', 0
-- A prompt that is larger than a minute's worth goes when the bucket is empty, and the rest counts if it is answered.
local wanted = {requests = 1, tokens = math.min(call.tokens, call.most.tokens)}
if call.is_refund then
  bucket.tokens = bucket.tokens and math.max(bucket.tokens - wanted.tokens, 0)
  return {}
end

bucket.at = now_ms()
for kind, amount in pairs(wanted) do
  local most = call.most[kind]
  bucket[kind], bucket['most_' .. kind] = most > 0 and bucket[kind] or 0, most
  local excess = bucket[kind] + amount - most
  if most > 0 and amount > 0 and excess > 0 and excess / most * 60000 > wait_ms then
    refusal, wait_ms = kind, excess / most * 60000
  end
end

local left = {}
for kind, amount in pairs(wanted) do
  if refusal == '' and call.most[kind] > 0 then bucket[kind] = bucket[kind] + amount end
  left[kind] = math.max(call.most[kind] - math.ceil(bucket[kind]), 0)
end
return {refusal, math.ceil(wait_ms), left.requests, left.tokens}
