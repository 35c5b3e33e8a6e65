-- read_pace: reads the tokens of one tenant, or of all with '*', in each of the last whole steps.
-- Returns those, the length of a step, and when the first began.
-- uses: usage

local STEPS_SHOWN = 180

local pace, first = {}, math.floor(now_ms() / PACE_STEP_MS) - STEPS_SHOWN
for i = 1, STEPS_SHOWN do pace[i] = counted(pace_key(first + i - 1), call.tenant) end
return {pace, PACE_STEP_MS, first * PACE_STEP_MS}
