-- Keeping the subqueues few, however many models and adapters have work.
--
-- When many needs of a lane have the same rule, their lines move to one shared subqueue, in which a claim finds the
-- next in O(log n). They move on when their rules change. A shared subqueue waits as a whole for its next line, so
-- lines stay apart where that could do harm: those of critical jobs, and all while memory is short.

local MOST_APART, MOST_MOVES = 8, 100

local moves_left, misplaced = MOST_MOVES, {}
-- The rank of the highest lane that has lines on their way, which no lower lane may overtake.
local unsettled_rank = math.huge

local function note_unsettled(lane) unsettled_rank = math.min(unsettled_rank, RANKS[lane]) end

local function shared_group(queue, lane, rule) return group_of(queue, lane, 'shared:' .. rule.id) end

-- Returns the places of a subqueue's lines: all, or as many as a claim may move and one more.
local function places_in(group, is_all)
  local places, last = {}, is_all and -1 or moves_left
  for _, tenant in ipairs(redis.call('ZRANGE', tenants_key(group), 0, last)) do
    for _, name in ipairs(redis.call('ZRANGE', lines_key(group, tenant), 0, last)) do
      places[#places + 1] = place_named(group, tenant, name)
    end
    if not is_all and #places > moves_left then break end
  end
  return places
end

-- Moves lines out of a subqueue, as far as one claim may. `group_for(place)` says where to, or nil for its own.
local function move_lines(subqueue, group_for, places)
  if moves_left == 0 then return note_unsettled(subqueue.lane) end
  for _, place in ipairs(places or places_in(subqueue.group)) do
    if moves_left == 0 then return note_unsettled(subqueue.lane) end
    moves_left = moves_left - 1
    close_line(place, subqueue.group)
    open_line(place, nil, group_for(place))
  end
end

local function group_by_own_rule(place)
  local rule = rule_for(place.queue, place.need)
  return type(rule) == 'table' and shared_group(place.queue, place.lane, rule) or nil
end

-- Takes out of another worker's subqueue the lines that this one can meet, if they wait there with some that it cannot.
local function take_own_lines(subqueue)
  local places, own = places_in(subqueue.group, true), {}
  for _, place in ipairs(places) do own[#own + 1] = group_by_own_rule(place) and place or nil end
  if own[1] and #own < #places then move_lines(subqueue, group_by_own_rule, own) end
end

local function may_share(subqueue)
  return type(subqueue.rule) == 'table' and not (subqueue.is_suspect or subqueue.is_foreign)
    and (subqueue.queue == '' or not (subqueue.lane == 'critical' or flags().is_holding))
end

-- Gathers the lines of those subqueues that are many with one rule. Returns whether any have moved.
local function share_subqueues(subqueues)
  local alike, is_shared, before = {}, {}, moves_left
  for _, subqueue in ipairs(subqueues) do
    if subqueue.shared_id then
      is_shared[subqueue.group] = true
    elseif subqueues[2] and may_share(subqueue) then
      subqueue.shared_in = shared_group(subqueue.queue, subqueue.lane, subqueue.rule)
      add(alike, subqueue.shared_in, 1)
    end
  end
  for _, subqueue in ipairs(subqueues) do
    local group, has_jobs = subqueue.shared_in, subqueue.shared_id and subqueue.queue ~= '' and not subqueue.is_foreign
    if group and (is_shared[group] or alike[group] > MOST_APART) then
      note_held(subqueue.rule.id)
      move_lines(subqueue, function() return group end)
    elseif has_jobs and flags().is_holding then
      move_lines(subqueue, function() return nil end)
    elseif has_jobs and not is_held(subqueue.shared_id) then
      move_lines(subqueue, group_by_own_rule)
    elseif has_jobs and call.looks_at_all and not rule_with_id(subqueue.shared_id) then
      take_own_lines(subqueue)
    end
  end
  return moves_left < before
end

-- Has a line that was found in the wrong shared subqueue go back to its own. Returns false if it has to wait for that.
local function send_back(place, can_be_met)
  if can_be_met or moves_left == 0 then note_unsettled(place.lane) end
  if moves_left == 0 then return false end
  moves_left, misplaced[#misplaced + 1] = moves_left - 1, place
  return true
end

-- Returns whether another claim should follow at once, for the lines that have moved or are yet to.
local function end_moves()
  for _, place in ipairs(misplaced) do open_line(place) end
  return unsettled_rank < math.huge
end
