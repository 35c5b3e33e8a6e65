-- Keeping the subqueues few, however many models and adapters have work.
--
-- When many needs of a lane have the same rule, their lines move to one shared subqueue, in which a claim finds the
-- next in O(log n). They move on when their rules change. Workers whose servers differ leave each other's alone.

local MOST_APART, MOST_MOVES = 8, 100

local moves_left, misplaced = MOST_MOVES, {}
local has_more_to_move = false

local function shared_group(queue, lane, rule) return group_of(queue, lane, 'shared:' .. rule.id) end

local function take_move()
  if moves_left == 0 then has_more_to_move = true else moves_left = moves_left - 1 end
  return not has_more_to_move
end

-- Moves a subqueue's lines, as far as one claim may. `group_for(place)` returns where to, or nil for the line's own.
local function move_lines(group, group_for)
  for _, tenant in ipairs(has_more_to_move and {} or redis.call('ZRANGE', tenants_key(group), 0, moves_left)) do
    for _, name in ipairs(redis.call('ZRANGE', lines_key(group, tenant), 0, moves_left)) do
      if not take_move() then return end
      local place = place_named(group, tenant, name)
      close_line(place, group)
      open_line(place, nil, group_for(place))
    end
  end
end

-- Gathers the lines of those subqueues that are many with one rule. Returns whether any have moved.
local function share_subqueues(subqueues)
  local alike, is_shared, before = {}, {}, moves_left
  for _, subqueue in ipairs(subqueues) do
    if subqueue.shared_id then
      is_shared[subqueue.group] = true
    elseif type(subqueue.rule) == 'table' and not (subqueue.is_suspect or subqueue.is_foreign) then
      subqueue.shared_in = shared_group(subqueue.queue, subqueue.lane, subqueue.rule)
      add(alike, subqueue.shared_in, 1)
    end
  end
  for _, subqueue in ipairs(subqueues) do
    local group = subqueue.shared_in
    if group and (is_shared[group] or alike[group] > MOST_APART) then
      note_held(subqueue.rule.id)
      move_lines(subqueue.group, function() return group end)
    elseif subqueue.is_stale then
      move_lines(subqueue.group, function(place)
        local rule = rule_for(place.queue, place.need)
        return type(rule) == 'table' and shared_group(place.queue, place.lane, rule) or nil
      end)
    end
  end
  return moves_left < before
end

-- Has a line that was found in the wrong shared subqueue go back to its own. Returns false if it has to wait for that.
local function send_back(place)
  if not take_move() then return false end
  misplaced[#misplaced + 1] = place
  return true
end

-- Returns whether another claim should follow at once, for the lines that have moved or are yet to.
local function end_moves()
  for _, place in ipairs(misplaced) do open_line(place) end
  return has_more_to_move or misplaced[1] ~= nil
end
