-- finish_and_claim: does both in one call, in which they share all that they read. Returns what each of them does, and
-- 1 if the worker should next finish without a claim.
-- uses: finishing claiming

-- A worker that takes again all the room that it makes would keep it for good, however busy it is. So this often one
-- leaves it to whichever is quickest.
local SHARING_MS = 200

local fenced = finish()
if not take_step() then
  wake_workers(call.worker)
  return {fenced, false, 0}
end
write_loads()
local reply, since = claim(#call.releases), flags().blocked_since
local should_share = call.releases[1] and since and math.abs(now_ms() - since) > SHARING_MS
if should_share then redis.call('SET', BLOCKED_WORKERS, now_ms()) end
return {fenced, reply, should_share and 1 or 0}
