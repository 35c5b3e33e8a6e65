-- A subqueue's "head" is its next member: the first of the first line of the tenant with the least virtual time.

local MOST_PLACED = 200
-- A line has up to so many of its tenant's turns in a row, and is charged for them all. That also keeps down the
-- adapters that a server has to hold at once. A tenant's batches still share each claim of a few turns.
local RUN, RUNS_A_CLAIM = 16, 4

-- How many turns the claim is likely to take, which says how much is worth reading at once.
local expected_turns = 2
local has_met_new_need = false

local function expect_turns(turns) expected_turns = math.max(turns, 1) end

-- Returns whether the tenant may start nothing here. A pause lets its running jobs have the permits that they ask for.
local function is_at_cap(subqueue, tenant)
  local terms = terms_of(tenant)
  if terms.is_paused and subqueue.queue ~= '' and not subqueue.is_follow_up then return true end
  return subqueue.cap and terms.max_in_flight and counted(IN_FLIGHT, subqueue.cap .. tenant) >= terms.max_in_flight
end

local ask_of = memoize(function(member)
  local owner, permit = string.match(member, '^(.*)/(.-)$')
  return cjson.decode(redis.call('HGET', asks_key(owner), permit))
end)

local function size_of(subqueue, member)
  if subqueue.queue == '' then return ask_of(member)[4] end
  local job = subqueue.servers and job_of(member)
  return job and job.size or false
end

-- Fills in the member of a line that a head stands for, and the one that follows it there.
local function with_member(head, subqueue, member, follower)
  head.member, head.follower, head.size = member, follower or false, size_of(subqueue, member)
  if subqueue.queue == '' then
    head.owner, head.permit = string.match(member, '^(.*)/(.-)$')
    head.since, head.is_a_tasks = unpack(ask_of(member), 5)
  end
  return head
end

local function read_run(ids)
  read_jobs(ids)
  for i = 1, math.max(#ids - 1, math.min(#ids, 1)) do
    local size = job_of(ids[i]) and job_of(ids[i]).size
    if size and size[6] then expect_prefixes(size[6]) end
  end
end

local function tenants_of(subqueue)
  subqueue.tenants = subqueue.tenants or front_of(tenants_key(subqueue.group), expected_turns + 1, true, function(names)
    read_terms(names)
    for _, name in ipairs(names) do expect_record(account_name(subqueue.pool, subqueue.lane, name)) end
  end)
  return subqueue.tenants
end

-- Takes the head's line out of its subqueue, and with its last line the tenant, and with its last tenant the subqueue.
local function drop_line(subqueue, head)
  if subqueue.shared_id then redis.call('HDEL', SHARED_LINES, head.place.line) end
  remove_member(head.lines, head.name)
  head.name, head.run = false, 0
  if head.has_other_lines then return end
  remove_member(subqueue.tenants, head.tenant)
  if not members_at(subqueue.tenants, 1) then redis.call('ZREM', subqueues_key(subqueue.queue), subqueue.group) end
end

-- Returns whether the worker can take the head's line here. If another subqueue is the place for it, it goes there.
local function is_in_its_place(subqueue, head)
  local rule, preferred = rule_for(subqueue.queue, head.place.need)
  local fits = type(rule) == 'table' and rule.pool == subqueue.pool
  local is_own = subqueue.queue == '' or rule_with_id(subqueue.shared_id)
  if fits and (rule.id == subqueue.shared_id or not is_own) then
    head.servers, head.preferred = rule, preferred or false
    return true
  elseif rule == nil then
    subqueue.is_done, subqueue.lacks_a_rule, has_met_new_need = true, true, true
  elseif is_own and send_back(head.place, rule ~= false) then
    drop_line(subqueue, head)
  else
    subqueue.is_done = true
  end
  return false
end

-- Points a head at its tenant's next line, and returns whether that can have the turn.
local function find_line(subqueue, head)
  if head.run > 0 then return true end
  local name, other = members_at(head.lines, 1)
  local run = subqueue.shared_id and RUN or math.min(math.floor(expected_turns / RUNS_A_CLAIM), RUN)
  head.has_other_lines = other ~= nil
  if name ~= head.name then
    local place = place_named(subqueue.group, head.tenant, name)
    local turns = math.ceil(expected_turns / #subqueue.tenants.members / #subqueue.lane_pool.subqueues)
    if other then turns = math.min(turns, math.max(run, math.ceil(turns / #head.lines.members))) end
    count_waiting(place, 0)
    head.name, head.place, head.batch = name, place, batch_of(place.batch) or false
    head.line = front_of(place.line, turns + 1, false, subqueue.queue ~= '' and read_run)
    head.due = head.batch and head.batch.due or false
    if subqueue.shared_id and not subqueue.is_foreign and not is_in_its_place(subqueue, head) then return false end
  end
  head.run = run
  return true
end

local function make_head(subqueue, tenant, account, has_rival)
  local head = subqueue.heads[tenant] or {tenant = tenant, account = account, clock = 0, has_rival = false, run = 0,
    lines = front_of(lines_key(subqueue.group, tenant), 3, true), name = false, has_other_lines = false, place = false,
    batch = false, line = false, due = false, member = false, follower = false, size = false,
    servers = subqueue.servers, preferred = subqueue.preferred}
  subqueue.heads[tenant], head.clock, head.has_rival = head, account.clock, has_rival
  if not find_line(subqueue, head) then return false end
  local member, follower = members_at(head.line, 1)
  -- Only a script that has failed, or a hand that deletes keys, leaves an empty line its turns.
  if not member then drop_line(subqueue, head) end
  return member and with_member(head, subqueue, member, follower) or false
end

-- Returns the head, if there is one. A tenant's score here may lag behind its clock, since its other needs move that
-- too. It is brought up to date when it comes to the front, once for each turn it had.
local function head_of(subqueue)
  local head = subqueue.head
  if head and head.clock == head.account.clock and not is_at_cap(subqueue, head.tenant) then return head end
  local tenants, placed = tenants_of(subqueue), 0
  subqueue.head = false
  while not (subqueue.head or subqueue.is_done) do
    local tenant, second = members_at(tenants, 1)
    local score = tenants.scores[tenant]
    if not tenant or score == math.huge then return false end
    if second and not subqueue.has_caught_up then
      subqueue.has_caught_up = true
      local latest = redis.call('ZRANGE', tenants.key, '(inf', '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, 1, 'WITHSCORES')[2]
      catch_up(subqueue.lane_pool.state, tonumber(latest) or 0)
    end
    if is_at_cap(subqueue, tenant) then
      set_score(tenants, tenant, math.huge)
      redis.call('SADD', parked_key(tenant), subqueue.group)
    else
      local account = subqueue.heads[tenant] and subqueue.heads[tenant].account
        or account_of(subqueue.pool, subqueue.lane, tenant)
      if score == JUST_JOINED or not account.clock then enter(account, subqueue.lane_pool.state, tenant) end
      if score ~= account.clock and (second or score == JUST_JOINED) then set_score(tenants, tenant, account.clock) end
      placed = placed + 1
      if score == account.clock or not second or placed >= MOST_PLACED then
        subqueue.head = make_head(subqueue, tenant, account, second ~= nil and tenants.scores[second] ~= math.huge)
      end
    end
  end
  return subqueue.head
end
