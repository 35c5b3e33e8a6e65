-- Which server has room for a request.
--
-- `call.first` has the marks of a server that nobody has looked at yet, and is false if no limit is searched for.
-- `call.cap` has the marks that the settings allow.

local SIZE_BAND = 0.05

-- Returns a server with its marks. Its `load` has the next request counted in, so that of two idle servers the heavier
-- comes first.
local marks_of = memoize(function(name)
  local state, cap, huge = server_record(name), call.cap, math.huge
  local found, weight = call.first and (state.upper and state or call.first) or {}, weight_of(name)
  local upper = math.min(found.upper or huge, cap.upper or huge)
  servers_read[name] = {name = name, state = state, upper = upper, can_rise = upper == found.upper, weight = weight,
    limit = math.min(found.limit or huge, cap.limit or huge), lower = math.min(found.lower or huge, cap.lower or huge),
    size_limit = math.min(found.size_limit or huge, cap.size_limit or huge), load = (counted(STOCK, name) + 1) / weight}
  return servers_read[name]
end)

-- Returns whether a request's size fits. One larger than the whole limit fits once only critical ones are left.
local function fits(server, units, share)
  return counted(STOCK_PLAIN, server.name) == 0
    or counted(STOCK_SIZES, server.name) + units <= server.size_limit * share
end

-- Returns whether enough slots are free. A request waits for at most half, or one long answer would idle the rest.
local function has_slots_for(server, sequences)
  if sequences == 1 or counted(STOCK_PLAIN, server.name) == 0 then return true end
  server.is_too_narrow = counted(STOCK, server.name) + math.min(sequences, server.upper / 2) > server.upper
  return not server.is_too_narrow
end

-- Returns whether critical jobs have room. A request with many sequences takes the headroom too, and they must not
-- wait.
local function has_headroom(server)
  local stock = counted(STOCK, server.name)
  if stock < server.limit then return true end
  local extra, critical = counted(STOCK_EXTRA, server.name), stock - counted(STOCK_PLAIN, server.name)
  return extra > 0 and stock - extra < server.limit and critical < server.limit - server.upper
end

local function note_urgent(server, slots)
  if slots > (server.state.urgent or 0) then server.state.urgent = slots end
end

local function is_within_band(server, skips_band)
  local stock, state = counted(STOCK, server.name), server.state
  if stock >= server.upper then
    state.is_closed = 1
  elseif state.is_closed and stock <= server.lower and fits(server, 0, 1 - SIZE_BAND) then
    state.is_closed = nil
  end
  if state.is_closed then
    server.is_full = true
    note_load(server.name)
  end
  return stock < server.upper and (skips_band or not state.is_closed)
end

-- Returns whether critical jobs have crowded the others out. Only then may the starvation guard use the headroom.
local function is_crowded(server)
  return counted(STOCK_PLAIN, server.name) < math.max(server.limit * policy().guarded, 1)
end

local function is_open(server, subqueue, is_guarded)
  local is_critical = subqueue.lane == 'critical'
  if server.kept_for == 'critical' or (server.kept_for and not is_critical) then return false end
  if subqueue.is_suspect and redis.call('SISMEMBER', WATCHED, server.name) == 1 then return false end
  if is_critical then return has_headroom(server) end
  if is_guarded and is_crowded(server) then return counted(STOCK, server.name) < server.limit end
  return is_within_band(server, subqueue.may_bypass)
end
