-- What waits and could go. Each need in each lane is a subqueue, and those of one lane and pool are a lane pool.
--
-- Where a queue has many subqueues, one that a worker cannot meet has a mark as its score: MARKED plus the time. Unless
-- a worker that can takes that off, claims soon stop reading it, all but those with `call.looks_at_all`.

local FEW, MARKED, FORGOTTEN_MS = 32, -2 ^ 50, 3000

local new_turns = {}

local function set_turn(subqueue, turn)
  subqueue.turn, new_turns[subqueue.queue] = turn, new_turns[subqueue.queue] or {}
  new_turns[subqueue.queue][subqueue.group] = turn
end

local function write_turns()
  for queue, turns in pairs(new_turns) do
    local scores = {}
    for group, turn in pairs(turns) do append(scores, turn, group) end
    for start = 1, #scores, AT_ONCE do
      redis.call('ZADD', subqueues_key(queue), 'XX', unpack(scores, start, math.min(start + AT_ONCE - 1, #scores)))
    end
  end
end

-- Returns the need of a shared subqueue's first line.
local function first_need(group)
  local tenant = redis.call('ZRANGE', tenants_key(group), 0, 0)[1]
  return place_named(group, tenant, redis.call('ZRANGE', lines_key(group, tenant), 0, 0)[1]).need
end

-- Gives a subqueue its `rule`, and as `ruled` the need that this is for.
local function find_rule(subqueue, wants)
  local queue, id = subqueue.queue, subqueue.shared_id
  if wants then
    subqueue.rule = not subqueue.is_suspect and wants[subqueue.need] and rule_in(wants[subqueue.need])
  elseif id and queue ~= '' and rule_with_id(id) then
    subqueue.rule = rule_with_id(id)
    note_held(id)
  else
    subqueue.ruled = id and first_need(subqueue.group) or string.gsub(subqueue.need, '^suspect:', '')
    subqueue.rule, subqueue.preferred = rule_for(queue, subqueue.ruled)
    if id and subqueue.rule == true then subqueue.rule = false end
  end
end

local function add_subqueues(by_lane, queue, wants)
  local flat = redis.call('ZRANGE', subqueues_key(queue), 0, FEW, 'REV', 'WITHSCORES')
  local is_crowded = #flat > 2 * FEW
  if is_crowded then
    local least = call.looks_at_all and '-inf' or MARKED + now_ms() - FORGOTTEN_MS
    flat = redis.call('ZRANGE', subqueues_key(queue), '+inf', least, 'BYSCORE', 'REV', 'WITHSCORES')
  end
  for i = #flat - 1, 1, -2 do
    local _, lane, need = parts_of(flat[i])
    local subqueue = {queue = queue, lane = lane, need = need, group = flat[i], turn = tonumber(flat[i + 1]),
      is_foreign = wants ~= nil, is_suspect = string.find(need, '^suspect:') ~= nil,
      shared_id = string.match(need, '^shared:(.*)'), rule = false, heads = {}, head = false}
    find_rule(subqueue, wants)
    if subqueue.rule and subqueue.turn < 0 then set_turn(subqueue, next_sequence()) end
    if subqueue.rule == false and is_crowded and subqueue.turn > 0 and lane ~= 'critical' and not wants then
      set_turn(subqueue, MARKED + now_ms())
    end
    table.insert(by_lane[lane], subqueue)
  end
end

-- Returns the subqueues in the order of their lanes. `is_quiet` says that there is no pause, ask or want.
local function list_subqueues(is_quiet)
  local by_lane, all = {critical = {}, default = {}, batch = {}, sheddable = {}}, {}
  local is_paused = is_quiet and {} or set_of(redis.call('SMEMBERS', PAUSED))
  for _, queue in ipairs(call.queues) do
    if not is_paused[queue] then add_subqueues(by_lane, queue) end
  end
  if not is_quiet then
    add_subqueues(by_lane, '')
    for queue, wants in pairs(others_wants(set_of(call.queues))) do
      if not is_paused[queue] then add_subqueues(by_lane, queue, wants) end
    end
  end
  for _, lane in ipairs(LANES) do
    for _, subqueue in ipairs(by_lane[lane]) do all[#all + 1] = subqueue end
  end
  return all
end

local function lacks_a_rule(subqueues)
  for _, subqueue in ipairs(subqueues) do
    if subqueue.rule == nil and not subqueue.is_foreign then return true end
  end
  return false
end

-- Returns the needs that the worker has to find rules for. Those in a shared subqueue are only told by the counters.
local function needs_to_learn(subqueues)
  local needs, own, has_shared = {}, set_of(call.queues), false
  for _, subqueue in ipairs(subqueues) do
    if own[subqueue.queue] and subqueue.ruled then needs[subqueue.ruled] = true end
    has_shared = has_shared or subqueue.lacks_a_rule
      or (subqueue.shared_id and own[subqueue.queue] and subqueue.rule == nil)
  end
  for field in pairs(has_shared and counts_in(WAITING) or {}) do
    local queue, _, need = parts_of(string.match(field, '^(.*):'))
    if own[queue] then needs[string.gsub(need, '^suspect:', '')] = true end
  end
  local list = {}
  for need in pairs(needs) do list[#list + 1] = need end
  return list
end

-- Returns the needs that the worker cannot meet now, and how many of those, at the front, are of critical jobs.
local function stranded_needs(subqueues)
  local stranded, urgent = {}, 0
  for _, subqueue in ipairs(subqueues) do
    if subqueue.rule == false and not subqueue.is_foreign then
      stranded[#stranded + 1] = subqueue.ruled
      if subqueue.lane == 'critical' then urgent = #stranded end
    end
  end
  return stranded, urgent
end

-- Notes in a subqueue what each of its turns will ask.
local function prepare(subqueue)
  local queue, need = subqueue.queue, subqueue.need
  local name = subqueue.is_suspect and string.sub(need, #'suspect:' + 1) or need
  subqueue.servers = subqueue.rule ~= true and subqueue.rule
  subqueue.pool = subqueue.servers and subqueue.rule.pool or SLOTS_POOL
  subqueue.label = queue .. ':' .. (queue == '' and subject_of(need) or name)
  subqueue.is_follow_up, subqueue.is_task = is_follow_up(need), string.find(need, '^task:') ~= nil
  subqueue.cap = subqueue.servers and 'requests:' or is_capped_task(need) and 'tasks:'
  expect_record(lane_name(subqueue.pool, subqueue.lane))
  expect_record(pool_name(subqueue.pool))
  if subqueue.servers then expect_servers(subqueue.servers) end
end

-- Returns the lane pools of the subqueues that the worker can meet, in the order of their lanes. In a lane whose
-- lines are being moved, only the first few are served.
local function lane_pools_of(subqueues)
  local lane_pools, by_name, crowd = {}, {}, 0
  for _, subqueue in ipairs(subqueues) do
    local is_crowd = subqueue.rule and not subqueue.shared_id and RANKS[subqueue.lane] >= unsettled_rank
    if is_crowd then crowd = crowd + 1 end
    if subqueue.rule and not (is_crowd and crowd > FEW) then
      subqueue.is_alone = not subqueues[2]
      prepare(subqueue)
      local name = lane_name(subqueue.pool, subqueue.lane)
      if not by_name[name] then
        by_name[name] = {lane = subqueue.lane, pool = subqueue.pool, subqueues = {}}
        lane_pools[#lane_pools + 1] = by_name[name]
      end
      subqueue.lane_pool = by_name[name]
      table.insert(by_name[name].subqueues, subqueue)
    end
  end
  -- While nothing that an earlier claim left is still there, new arrivals need not wait for the lower mark.
  local is_held_up = {}
  for _, lane_pool in ipairs(lane_pools) do
    lane_pool.state = lane_state(lane_pool.pool, lane_pool.lane)
    for _, subqueue in ipairs(lane_pool.subqueues) do
      is_held_up[subqueue.pool] = is_held_up[subqueue.pool] or subqueue.turn <= (pool_state(subqueue.pool).held_at or 0)
    end
  end
  for _, subqueue in ipairs(subqueues) do subqueue.may_bypass = subqueue.pool and not is_held_up[subqueue.pool] end
  return lane_pools
end
