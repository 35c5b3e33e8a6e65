-- note_history: notes when each of `call.problems` began, and adds the servers' state to each history that is due.
-- `call.servers` has each one's requests, limit and health, where a higher number is worse.
-- Returns the starts of the problems. One is negative if nobody had looked for a while before it was found.

local UNWATCHED_MS, KEPT_SECONDS = 15000, 86400

allow_oom()
local now, wanted = now_ms(), set_of(call.problems)
local was_watched = now - (redis.call('HGET', PROBLEMS, '') or 0) < UNWATCHED_MS
for _, problem in ipairs(redis.call('HKEYS', PROBLEMS)) do
  if not wanted[problem] then redis.call('HDEL', PROBLEMS, problem) end
end
for problem in pairs(wanted) do redis.call('HSETNX', PROBLEMS, problem, was_watched and now or -now) end
redis.call('HSET', PROBLEMS, '', now)
redis.call('EXPIRE', PROBLEMS, KEPT_SECONDS)

for seconds, length in pairs(call.steps) do
  local key, step = HISTORY .. seconds, math.floor(now / 1000 / seconds)
  local newest = redis.call('LINDEX', key, 0)
  local sample = newest and cjson.decode(newest)
  if sample and sample.step == step then
    -- A step shows the worst health that a server had in it.
    local is_changed = false
    for server, state in pairs(call.servers) do
      local noted = sample.servers[server]
      if noted and noted[3] < state[3] then noted[3], is_changed = state[3], true end
    end
    if is_changed then redis.call('LSET', key, 0, cjson.encode(sample)) end
  else
    local servers = {}
    for server in pairs(call.servers) do expect_record(server_name(server)) end
    for server, state in pairs(call.servers) do
      local tokens = peek_record(server_name(server))
      servers[server] = {state[1], state[2], state[3], tokens.input or 0, tokens.cached or 0, tokens.output or 0}
    end
    redis.call('LPUSH', key, cjson.encode({step = step, at = now, servers = servers}))
    redis.call('LTRIM', key, 0, length)
    redis.call('EXPIRE', key, KEPT_SECONDS)
  end
end
return redis.call('HGETALL', PROBLEMS)
