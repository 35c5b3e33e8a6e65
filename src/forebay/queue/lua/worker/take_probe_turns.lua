-- take_probe_turns: gives one worker at a time the turn to probe a server and set its limits. Returns for each of
-- `call.servers` the ms until its next probe is due, the same for when something waits, and, if it is this caller's
-- turn, the server's record as JSON.
-- uses: accounts usage stock

-- Longer than a reading of the server's metrics may take.
local TURN_MS = 5000

allow_oom()
local now, workers = now_ms(), memoize(function() return redis.call('ZCARD', WORKERS) end)

local function take_turn(server)
  local state = peek_record(server_name(server))
  local due, pressed_due = (state.look_at or 0) - now, (state.pressed_look_at or 0) - now
  if math.min(due, state.pressed and pressed_due or due) > 0 then return {due, pressed_due} end

  state = server_record(server)
  local sample = cjson.encode({record = state, now = now, stock = counted(STOCK, server),
    size = counted(STOCK_SIZES, server), workers = workers()})
  state.pressed, state.is_short, state.accepted, state.urgent = nil, nil, nil, nil
  state.look_at, state.pressed_look_at = now + TURN_MS, now + TURN_MS
  return {0, 0, sample}
end

local turns = {}
for _, server in ipairs(call.servers) do expect_record(server_name(server)) end
for i, server in ipairs(call.servers) do turns[i] = take_turn(server) end
return turns
