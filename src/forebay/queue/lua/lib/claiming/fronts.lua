-- The "front" of a sorted set is its first members. A claim reads them in runs, and writes its changes at its end.
--
-- `members` has them backwards, so that the first is the cheapest to take. `is_whole` says that there are no others.

local MOST_AT_ONCE = 256

local fronts = {}

local function write_front(front)
  local scores = {}
  for member in pairs(front.changed) do
    append(scores, front.scores[member] == math.huge and 'inf' or front.scores[member], member)
  end
  call_for_all('ZREM', front.key, front.removed)
  call_for_all('ZADD', front.key, scores)
  front.changed, front.removed = {}, {}
end

local function write_fronts()
  local emptied = {}
  for key, front in pairs(fronts) do
    if front.is_whole and not front.members[1] then emptied[#emptied + 1] = key else write_front(front) end
  end
  fronts = {}
  call_for_all('DEL', nil, emptied)
end

-- `size` is the length of the first run. `on_read` is given the members of each, in order. Only a front that
-- `has_scores` can be given new ones.
local function front_of(key, size, has_scores, on_read)
  fronts[key] = fronts[key] or {key = key, size = size, members = {}, scores = has_scores and {}, changed = {},
    removed = {}, on_read = on_read}
  return fronts[key]
end

local function read_front(front, least)
  write_front(front)
  local size, in_order, members = math.max(front.size, least), {}, {}
  if front.scores then
    local flat = redis.call('ZRANGE', front.key, 0, size - 1, 'WITHSCORES')
    for i = 2, #flat, 2 do in_order[i / 2], front.scores[flat[i - 1]] = flat[i - 1], tonumber(flat[i]) end
  else
    in_order = redis.call('ZRANGE', front.key, 0, size - 1)
  end
  for i = #in_order, 1, -1 do members[#members + 1] = in_order[i] end
  front.members, front.is_whole, front.size = members, #members < size, math.min(2 * size, MOST_AT_ONCE)
  if front.on_read then front.on_read(in_order) end
end

-- Returns the member at a rank, counted from 1, and the one after it.
local function members_at(front, rank)
  if #front.members <= rank and not front.is_whole then read_front(front, rank + 1) end
  local at = #front.members - rank + 1
  return front.members[at], front.members[at - 1]
end

local function take_out(front, member)
  local members = front.members
  for i = #members, 1, -1 do
    if members[i] == member then return table.remove(members, i) end
  end
end

local function remove_member(front, member)
  take_out(front, member)
  front.removed[#front.removed + 1], front.changed[member] = member, nil
end

-- Moves a member to its new score. Past the last one that was read, it leaves the front.
local function set_score(front, member, score)
  local members, scores = front.members, front.scores
  take_out(front, member)
  scores[member], front.changed[member] = score, true
  local low, high = 1, #members + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    local other = members[middle]
    if scores[other] > score or (scores[other] == score and other > member) then low = middle + 1 else high = middle end
  end
  if low > 1 or front.is_whole then table.insert(members, low, member) end
end
