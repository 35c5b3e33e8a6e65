-- store_limits: stores the limits that a probe of a server has found.
-- uses: accounts usage stock

allow_oom()
local state, now = server_record(call.server), now_ms()
-- This probe outlasted its turn, and a later one has already been stored.
if (state.looked_at or 0) > call.looked_at then return end

local function has_risen(mark)
  return (call.marks[mark] or math.huge) > (state[mark] or (mark == 'size_limit' and math.huge or 0))
end
has_free_stock = has_risen('upper') or has_risen('limit') or has_risen('size_limit')
for _, mark in ipairs({'limit', 'upper', 'lower', 'size_limit'}) do state[mark] = call.marks[mark] end
if call.round ~= (state.round or 0) then state.in_round = nil end
if has_free_stock then note_load(call.server) end
state.belief, state.round, state.rate, state.looked_at = call.belief, call.round, call.rate, call.looked_at
state.look_at, state.pressed_look_at = now + call.wait_ms, now + call.pressed_wait_ms

wake_workers()
