-- The servers of a rule, least loaded first.
--
-- A rule with few servers has them all read. For one with many, a claim now and then "surveys" them all, and writes
-- their loads to a sorted set. Every change of stock keeps that up, and the claims between read only its first members.

local HAS_MANY = '^' .. string.rep('[^,]*,', 8)
local KEPT_MS = 2000

local function names_of(rule)
  if not rule.all then
    rule.all = {}
    for name in string.gmatch(rule.names, '[^,]+') do rule.all[#rule.all + 1] = name end
  end
  return rule.all
end

local function has_many(rule)
  if rule.has_many == nil then rule.has_many = string.find(rule.names, HAS_MANY) ~= nil end
  return rule.has_many
end

local function expect_servers(rule)
  expect_record(SURVEYS)
  expect_record(PREFIX_SIZES)
  for _, name in ipairs(has_many(rule) and {} or names_of(rule)) do expect_server(name) end
end

local function add_servers(list, names)
  for _, name in ipairs(names) do expect_server(name) end
  for _, name in ipairs(names) do list[#list + 1] = marks_of(name) end
end

-- Returns the stock and the weight of a list's servers together.
local function sum_up(list)
  local stock, weight = 0, 0
  for _, server in ipairs(list) do stock, weight = stock + counted(STOCK, server.name), weight + server.weight end
  return stock, weight
end

local function survey(rule, list)
  local loads = {}
  for _, server in ipairs(list) do
    server.is_full = counted(STOCK, server.name) >= server.upper
    append(loads, rank_of(server.name, server.is_full), server.name)
  end
  call_for_all('ZADD', loads_key(rule.id), loads)
  redis.call('PEXPIRE', loads_key(rule.id), KEPT_MS)
  fresh_surveys()[rule.id] = {now_ms(), sum_up(list)}
end

-- Returns the servers of a rule that the claim has read. Unless it `is_whole`, the rest have a `next_rank` or more.
local function list_of(rule)
  if not rule.list then
    rule.list = {is_whole = not (has_many(rule) and fresh_surveys()[rule.id]), next_rank = 0}
    if rule.list.is_whole then add_servers(rule.list, names_of(rule)) end
    if rule.list.is_whole and has_many(rule) then survey(rule, rule.list) end
  end
  return rule.list
end

local function read_more(rule, at_least)
  local list, names = rule.list, {}
  local size = math.max(#list, at_least)
  local flat = redis.call('ZRANGE', loads_key(rule.id), #list, #list + size, 'WITHSCORES')
  for i = 1, math.min(#flat / 2, size) do names[i] = flat[2 * i - 1] end
  add_servers(list, names)
  list.is_whole, list.next_rank = #flat <= 2 * size, tonumber(flat[2 * size + 2])
end

-- Returns the least loaded server of a rule that is in neither of two sets. Those that were full when last seen come
-- into question only `with_full`. `at_least` says how many to read if that takes more.
local function least_loaded(rule, shut, tried, with_full, at_least)
  local list = list_of(rule)
  while true do
    local best, least = nil, math.huge
    for i = 1, #list do
      local server = list[i]
      if server.load < least and not shut[server] and not tried[server] then best, least = server, server.load end
    end
    if list.is_whole or least <= list.next_rank or (list.next_rank >= FULL_RANK and not with_full) then return best end
    read_more(rule, at_least)
  end
end

-- Returns the stock and the weight of all the servers of a rule.
local function totals_of(rule)
  if list_of(rule).is_whole then return sum_up(rule.list) end
  return unpack(fresh_surveys()[rule.id], 2)
end

-- Tells the search for the limits what holds a waiting request back.
local function note_waiting(rule, spare_slots, is_critical)
  for _, server in ipairs(list_of(rule)) do
    if is_critical and counted(STOCK, server.name) >= server.limit then note_urgent(server, server.limit) end
    if counted(STOCK, server.name) <= server.lower and not server.is_too_narrow then
      server.state.is_short = not spare_slots and 1 or server.state.is_short
    elseif spare_slots and server.can_rise then
      server.state.pressed = math.max(server.state.pressed or 0, spare_slots + 1)
    end
  end
end
