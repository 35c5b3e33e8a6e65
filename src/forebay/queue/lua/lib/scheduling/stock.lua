-- The stock: the sequences that are out at each server. A permit is for one request, which may have several.
--
-- A server's record holds what the last probe of that server found:
--   limit, upper, lower   the limit for critical work and the watermarks for the rest, in sequences
--   size_limit            in the sizer's units
--   rate                  replies a second
--   belief, round, looked_at, look_at, pressed_look_at   the search's state as JSON, and the times of its probes
-- and what the scripts note for the next probe:
--   is_closed   the stock has reached the upper mark, and not been down to the lower one since
--   pressed     set if work waited for room here. Its value is 1 more than the free slots of that worker
--   is_short    set if work had room here, but waited for a worker's slot
--   urgent      the most slots of the headroom that critical jobs have taken, or very many if one found none
--   accepted    the least stock that was left after the server had refused a request
--   answered    replies so far, and as answered_extra their sequences beyond the first of each
--   input, cached, output   the tokens of those replies, for the history
--   in_round, calm   the count, ms, work and stock, summed over the replies of this round, and of a nearly idle server

local SERVER_SECONDS = 86400
local CALM_STOCK, MOST_CALM_REPLIES = 2, 16
-- A prompt is read in one pass and an answer written token by token, so a token of each takes about this ratio of time.
local PROMPT_TOKEN_WORK = 1 / 20

-- A server that was full when last seen has this added to its load, in the sorted sets of server_lists.lua.
local FULL_RANK, SURVEY_MS = 2 ^ 30, 50

local server_record = memoize(function(server) return record(server_name(server), SERVER_SECONDS) end)

local function expect_server(server)
  expect_record(server_name(server))
  count(STOCK, server, 0)
  count(STOCK_SIZES, server, 0)
  count(STOCK_PLAIN, server, 0)
end

local function weight_of(server) return call.server_weights and call.server_weights[server] or 1 end

local function rank_of(server, is_full)
  return (counted(STOCK, server) + 1) / weight_of(server) + (is_full and FULL_RANK or 0)
end

local fresh_surveys = memoize(function()
  local surveys = record(SURVEYS)
  for id, survey in pairs(surveys) do
    if math.abs(now_ms() - survey[1]) > SURVEY_MS then surveys[id] = nil end
  end
  return surveys
end)

local servers_read, servers_freed, moved = {}, {}, {}

local function write_loads()
  local loads = {}
  for server in pairs(next(moved) and next(fresh_surveys()) and moved or {}) do
    append(loads, rank_of(server, servers_read[server] and servers_read[server].is_full), server)
  end
  for id in pairs(loads[1] and fresh_surveys() or {}) do redis.call('ZADD', loads_key(id), 'XX', unpack(loads)) end
  moved = {}
end

-- Says that a server's stock or its room has changed.
local function note_load(server)
  if not moved[server] then
    moved[server] = true
    finally(write_loads)
  end
end

local function count_permit(permit, by)
  local sequences = permit.sequences or 1
  note_load(permit.server)
  count(STOCK, permit.server, by * sequences)
  if sequences > 1 then count(STOCK_EXTRA, permit.server, by * (sequences - 1)) end
  count(STOCK_SIZES, permit.server, by * permit.units)
  if permit.prefix then
    local field = permit.server .. ':' .. permit.prefix
    local is_only_holder = counted(HELD_PREFIXES, field) == (by > 0 and 0 or 1)
    count(HELD_PREFIXES, field, by)
    if is_only_holder then count(STOCK_SIZES, permit.server, by * permit.prefix_units) end
  end
  count(STOCK_LANES, permit.depth, by)
  count(IN_FLIGHT, 'requests:' .. permit.tenant, by)
  if permit.lane ~= 'critical' then count(STOCK_PLAIN, permit.server, by * sequences) end
  if permit.is_suspect then redis.call(by > 0 and 'SADD' or 'SREM', WATCHED, permit.server) end
end

local function add_reply(state, kind, permit, use)
  local work = 1 + (use.output or 0) + ((use.prompt or 0) - (use.cached or 0)) * PROMPT_TOKEN_WORK
  local sums = state[kind] or {0, 0, 0, 0}
  local kept = kind == 'calm' and sums[1] >= MOST_CALM_REPLIES and 1 - 1 / MOST_CALM_REPLIES or 1
  sums[1], sums[2], sums[3] = sums[1] * kept + 1, sums[2] * kept + use.ms, sums[3] * kept + work
  sums[4], state[kind] = sums[4] * kept + permit.stock, sums
end

-- A permit that was out at a refusal, and then comes back unused, was counted as accepted although it was never sent.
local function note_unused(permit)
  local state = server_record(permit.server)
  if not state.accepted then return end
  state.accepted = math.min(state.accepted,
    math.max(state.accepted - (permit.sequences or 1), counted(STOCK, permit.server)))
end

local function note_use(permit, use)
  local state = server_record(permit.server)
  if use.is_refused then state.accepted = math.min(state.accepted or math.huge, counted(STOCK, permit.server)) end
  if use.prompt then
    state.input, state.cached = (state.input or 0) + use.prompt, (state.cached or 0) + use.cached
    state.output = (state.output or 0) + use.output
  end
  if not use.ms then return end
  state.answered = (state.answered or 0) + 1
  if permit.sequences then state.answered_extra = (state.answered_extra or 0) + permit.sequences - 1 end
  if permit.round == (state.round or 0) then add_reply(state, 'in_round', permit, use) end
  if permit.stock <= CALM_STOCK then add_reply(state, 'calm', permit, use) end
end

local function unpark_if_capped(tenant)
  if terms_of(tenant).max_in_flight then unpark(tenant) end
end

local function return_permit(permit, use)
  count_permit(permit, -1)
  unpark_if_capped(permit.tenant)
  if use then note_use(permit, use) else note_unused(permit) end
  if use and use.prompt then note_tokens(permit, use) end
  correct_charge(permit, use and not use.is_refused and use or nil)
  has_free_stock, servers_freed[permit.server] = true, true
end
