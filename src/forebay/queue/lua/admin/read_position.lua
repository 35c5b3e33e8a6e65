-- read_position: reads where a job stands, for `forebay why`. Its shape is that which `explain.py` parses.
-- `call.pools` has the pool of each need that the workers can meet with a server.
-- uses: reading accounts

local stage = stage_of(call.id)
if not stage then return nil end
local job = redis.call('HMGET', job_key(call.id), 'queue', 'lane', 'need', 'tenant', 'since', 'attempts')
local queue, lane, need, tenant = unpack(job)

local function pool_of(of)
  local name = string.gsub(of, '^suspect:', '')
  local pool = string.match(name, '^permit:[^:]*:([^:]*)') or call.pools[name]
  return pool and '+' .. pool or string.find(name, '^task:') and SLOTS_POOL or name, name
end
local pool = pool_of(need)

-- Each line that competes with the job: lane, tenant, whether it is the job's own, length, weight, and a job's cost.
local lines, group, has_own = {}, group_of(queue, lane, need), false
local function add_line(its_queue, its_lane, its_tenant, line, its_need)
  local its_pool, name = pool_of(its_need)
  if its_pool ~= pool then return end
  local size = redis.call('HGET', job_key(redis.call('ZRANGE', line, 0, 0)[1]), 'size')
  local seen = seen_of(account_of(pool, its_lane, its_tenant), its_queue .. ':' .. name, pool, its_lane)
  local _, cost = estimate(size and cjson.decode(size), seen)
  lines[#lines + 1] = {lane = its_lane, tenant = its_tenant, length = redis.call('ZCARD', line), cost = cost,
    weight = terms_of(its_tenant).weight, is_own = line == line_key(group, tenant)}
  has_own = has_own or lines[#lines].is_own
end

for _, each in ipairs(stage == 'waiting' and redis.call('HKEYS', BACKLOG) or {}) do
  if each == queue or (pool ~= SLOTS_POOL and redis.call('SISMEMBER', PAUSED, each) == 0) then
    each_line(each, function(...) add_line(each, ...) end)
  end
end
-- Of very many tenants only the first are read.
if stage == 'waiting' and not has_own then add_line(queue, lane, tenant, line_key(group, tenant), need) end

local asks = 0
for _, ask in ipairs(redis.call('ZRANGE', needs_key('', lane), 0, -1)) do
  asks = asks + redis.call('ZCARD', line_key(group_of('', lane, ask), tenant))
end

local due = redis.call('ZSCORE', DELAYED, call.id)
return cjson.encode({stage = stage, queue = queue, lane = lane, need = need, tenant = tenant, asks = asks,
  waited_ms = now_ms() - job[5], attempts = tonumber(job[6]) or 0, due_ms = due and due - now_ms() or nil,
  rank = redis.call('ZRANK', line_key(group, tenant), call.id) or 0, lines = lines, shares = policy().shares,
  cap_reached = redis.call('SISMEMBER', parked_key(tenant), group) == 1 and terms_of(tenant).max_in_flight or nil})
