-- discard_dead_letters: removes dead letters. Returns how many there were.
-- uses: dead_letters

local dropped = 0
for _, id in ipairs(call.ids) do dropped = dropped + (drop_letter(id) and 1 or 0) end
return dropped
