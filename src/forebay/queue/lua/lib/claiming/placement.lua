-- Which of the servers that have room gets a request.
--
-- `call.load_factor` is false unless requests go to the servers that have their prefixes.

-- Of what is left to read. A request that would lose less than this at another server does not mind which it gets.
local WORTH_WAITING = 1 / 4
local NO_SERVERS = {}

-- Returns what a request would add to a server's stock. A prefix that is held there already does not count again.
local function units_at(server, candidate)
  local prefix = candidate.prefixes and policy().sizer == 'tokens' and shared_prefix(candidate.prefixes, server.name)
  local is_held = prefix and counted(HELD_PREFIXES, server.name .. ':' .. prefix) > 0
  return is_held and math.max(candidate.units - tokens_in(prefix), 1) or candidate.units
end

-- Returns whether a server can take a candidate, and whether it is open at all. Of the open ones for which the request
-- is too large, the one that is nearest to having room becomes its `server_to_drain`.
local function has_room(server, candidate, is_guarded)
  if not is_open(server, candidate.subqueue, is_guarded) then return false, false end
  if candidate.subqueue.lane == 'critical' or ((server.size_limit == math.huge
    or fits(server, units_at(server, candidate), 1)) and has_slots_for(server, candidate.sequences)) then
    return true, true
  end
  local emptiest = candidate.server_to_drain
  if not emptiest or counted(STOCK_SIZES, server.name) < counted(STOCK_SIZES, emptiest.name) then
    candidate.server_to_drain = server
  end
  return false, true
end

-- Room only shrinks in a claim, so a server that was shut to a subqueue stays so.
local function least_loaded_with_room(candidate, is_guarded)
  local subqueue, kind, tried = candidate.subqueue, is_guarded and 'shut_to_guard' or 'shut', NO_SERVERS
  local with_full = subqueue.lane == 'critical' or is_guarded or subqueue.may_bypass
  subqueue[kind] = subqueue[kind] or {}
  while true do
    local server = least_loaded(candidate.head.servers, subqueue[kind], tried, with_full, expected_turns)
    if not server then return false end
    local can_take, is_open_to_it = has_room(server, candidate, is_guarded)
    if can_take then return server end
    if is_open_to_it and tried == NO_SERVERS then tried = {} end
    (is_open_to_it and tried or subqueue[kind])[server] = true
  end
end

local function is_over_its_share(server, rule)
  local stock, weight = totals_of(rule)
  return server.load > call.load_factor * (stock + 1) / weight
end

-- Returns the servers of a rule that have had a prefix.
local function holders_of(entry, rule)
  if not rule.by_id then
    rule.by_id = {}
    for _, name in ipairs(names_of(rule)) do
      rule.by_id[short_id(name)] = rule.by_id[short_id(name)] or {}
      table.insert(rule.by_id[short_id(name)], name)
    end
  end
  local holders = {}
  for _, id in ipairs(ids_in(entry)) do
    for _, name in ipairs(rule.by_id[id] or {}) do holders[#holders + 1] = marks_of(name) end
  end
  return holders
end

-- Returns the server with room that has the longest prefix, if any has one, and how many tokens that saves. The third
-- value has the `tokens` that would be saved at a `server` that has no room.
local function warmest(candidate, is_guarded)
  local prefixes, rule, missed = candidate.prefixes, candidate.head.servers, nil
  for i = #prefixes, 1, -1 do
    local entry = entry_of(prefixes[i])
    if is_everywhere(entry) then return nil, tokens_in(prefixes[i]), missed end
    if entry ~= '' then
      local holders, tokens, best = holders_of(entry, rule), tokens_in(prefixes[i]), nil
      for _, server in ipairs(holders) do
        if (not best or server.load < best.load) and has_room(server, candidate, is_guarded) then best = server end
      end
      -- One more miss costs a common prefix little, and without it all the work would go to the first server.
      local spreads = best and uses_of(entry) >= USES_A_SERVER * #holders and is_over_its_share(best, rule)
      if best then return not spreads and best or nil, tokens, missed end
      missed = missed or holders[1] and {server = holders[1], tokens = tokens}
    end
  end
  return nil, 0, missed
end

-- Gives a candidate its `server`, and sets `is_cold` if a full one would be much better.
local function choose_server(candidate, is_guarded)
  local head = candidate.head
  if candidate.prefixes then expect_prefixes(candidate.prefixes) end
  local preferred = head.preferred and marks_of(head.preferred)
  candidate.server = preferred and has_room(preferred, candidate, is_guarded) and preferred
    or least_loaded_with_room(candidate, is_guarded)
  if candidate.server and candidate.prefixes and call.load_factor and not preferred
    and string.find(head.servers.names, ',', 1, true) then
    local warm, saved, missed = warmest(candidate, is_guarded)
    candidate.server = warm or candidate.server
    candidate.is_cold = missed and missed.tokens - saved >= (head.size[1] - saved) * WORTH_WAITING
    -- Its limit is tried higher only if work waits for it, and this would have.
    local state = candidate.is_cold and missed.server.can_rise and missed.server.state
    if state then state.pressed = state.pressed or 1 end
  end
end
