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
--   accepted    the least stock that was left after the server had refused a request
--   answered    replies so far, and as answered_extra their sequences beyond the first of each
--   input, cached, output   the tokens of those replies, for the history
--   round:*, calm:*   count, ms, work and stock, summed over the replies of this round, and of a nearly idle server

local SERVER_SECONDS = 86400
local CALM_STOCK, MOST_CALM_REPLIES = 2, 16
-- A prompt is read in one pass and an answer written token by token, so a token of each takes about this ratio of time.
local PROMPT_TOKEN_WORK = 1 / 20

local server_record = memoize(function(server) return record(server_key(server), SERVER_SECONDS) end)

local function count_permit(permit, by)
  local sequences = permit.sequences or 1
  count(STOCK, permit.server, by * sequences)
  if sequences > 1 then count(STOCK_EXTRA, permit.server, by * (sequences - 1)) end
  count(STOCK_SIZES, permit.server, by * permit.units)
  if permit.prefix then
    local field = permit.server .. ':' .. permit.prefix
    local is_only_holder = counted(HELD_PREFIXES, field) == (by > 0 and 0 or 1)
    count(HELD_PREFIXES, field, by)
    if is_only_holder then count(STOCK_SIZES, permit.server, by * permit.prefix_units) end
  end
  count(STOCK_LANES, permit.lane .. ':' .. permit.subject, by)
  count(IN_FLIGHT, 'requests:' .. permit.tenant, by)
  if permit.lane ~= 'critical' then count(STOCK_PLAIN, permit.server, by * sequences) end
  if permit.is_suspect then redis.call(by > 0 and 'SADD' or 'SREM', WATCHED, permit.server) end
end

local function add_to(state, field, kept, value) state[field] = (state[field] or 0) * kept + value end

local function add_reply(state, sums, permit, use)
  local work = 1 + (use.output or 0) + ((use.prompt or 0) - (use.cached or 0)) * PROMPT_TOKEN_WORK
  local kept = sums == 'calm:' and (state['calm:count'] or 0) >= MOST_CALM_REPLIES and 1 - 1 / MOST_CALM_REPLIES or 1
  add_to(state, sums .. 'count', kept, 1)
  add_to(state, sums .. 'ms', kept, use.ms)
  add_to(state, sums .. 'work', kept, work)
  add_to(state, sums .. 'stock', kept, permit.stock)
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
    add(state, 'input', use.prompt)
    add(state, 'cached', use.cached)
    add(state, 'output', use.output)
  end
  if not use.ms then return end
  state.answered = (state.answered or 0) + 1
  if permit.sequences then state.answered_extra = (state.answered_extra or 0) + permit.sequences - 1 end
  if permit.round == (state.round or 0) then add_reply(state, 'round:', permit, use) end
  if permit.stock <= CALM_STOCK then add_reply(state, 'calm:', permit, use) end
end

local function unpark_if_capped(tenant)
  if terms_of(tenant).max_in_flight then unpark(tenant) end
end

local function return_permit(permit, use)
  count_permit(permit, -1)
  unpark_if_capped(permit.tenant)
  if use then note_use(permit, use) else note_unused(permit) end
  if use and use.prompt then meter(permit, use) end
  correct_charge(permit, use and not use.is_refused and use or nil)
  has_free_stock = true
end
