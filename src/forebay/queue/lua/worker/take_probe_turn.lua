-- take_probe_turn: gives one worker at a time the turn to probe a server and set its limits. Returns the ms until the
-- next probe is due, the same for when something waits, and, if it is this caller's turn, the server's record as JSON.
-- uses: accounts usage stock

-- Longer than a reading of the server's metrics may take.
local TURN_MS = 5000

allow_oom()
local state, now = server_record(call.server), now_ms()
local due, pressed_due = (state.look_at or 0) - now, (state.pressed_look_at or 0) - now
if math.min(due, state.pressed and pressed_due or due) > 0 then return {due, pressed_due} end

local sample = cjson.encode({record = state, now = now, stock = counted(STOCK, call.server),
  size = counted(STOCK_SIZES, call.server), workers = redis.call('ZCARD', WORKERS)})
state.pressed, state.is_short, state.accepted = nil, nil, nil
state.look_at, state.pressed_look_at = now + TURN_MS, now + TURN_MS
return {0, 0, sample}
