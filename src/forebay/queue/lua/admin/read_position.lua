-- read_position: reads where a job stands, for `forebay why`. Its shape is that which `explain.py` parses.
-- `call.pools` has the pool of each need that the workers can meet with a server.
-- uses: reading accounts

local stage = stage_of(call.id)
if not stage then return nil end
local own, job = place_of(call.id)
local queue, lane, need, tenant = own.queue, own.lane, own.need, own.tenant

local function pool_of(of)
  local name = string.gsub(of, '^suspect:', '')
  local pool = string.match(name, '^permit:[^:]*:([^:]*)') or call.pools[name]
  return pool and '+' .. pool or string.find(name, '^task:') and SLOTS_POOL or name, name
end
local pool = pool_of(need)

-- Each line that competes with the job: lane, tenant, whether it is the job's own, length, weight, a job's cost, and
-- its place among the batches that go ahead.
local lines, has_own, paused = {}, false, set_of(redis.call('SMEMBERS', PAUSED))
local function add_line(place)
  local its_pool, name = pool_of(place.need)
  local is_served = place.queue == queue or (pool ~= SLOTS_POOL and place.queue ~= '' and not paused[place.queue])
  local is_own, batch = place.line == own.line, batch_of(place.batch)
  if its_pool ~= pool or not is_served or (terms_of(place.tenant).is_paused and not is_own) then return end
  local first = job_of(redis.call('ZRANGE', place.line, 0, 0)[1])
  local label = place.queue .. ':' .. (its_pool == SLOTS_POOL and name or select(3, parts_of(subqueue_of(place))))
  local seen = seen_of(account_of(pool, place.lane, place.tenant), label)
  local _, cost = estimate(first and first.size, seen, lane_state(pool, place.lane).output)
  local unsent = batch and batch.label == place.queue .. ':' .. place.need and unsent_rows(batch) or 0
  lines[#lines + 1] = {lane = place.lane, tenant = place.tenant, length = redis.call('ZCARD', place.line) + unsent,
    cost = cost, weight = terms_of(place.tenant).weight, is_own = is_own, due = batch and batch.due}
  has_own = has_own or is_own
end

if stage == 'waiting' then each_line(add_line) end
-- Its line may be held, and of very many tenants only the first are read.
if stage == 'waiting' and not has_own then add_line(own) end

local asks = 0
each_line(function(place) asks = asks + (place.lane == lane and redis.call('ZCARD', place.line) or 0) end, '', tenant)

local due, terms = redis.call('ZSCORE', DELAYED, call.id), terms_of(tenant)
local is_parked = redis.call('SISMEMBER', parked_key(tenant), subqueue_of(own)) == 1
return cjson.encode({stage = stage, queue = queue, lane = lane, need = need, tenant = tenant, asks = asks,
  waited_ms = now_ms() - job.since, attempts = job.attempts or 0, due_ms = due and due - now_ms() or nil,
  rank = redis.call('ZRANK', own.line, call.id) or 0, lines = lines, shares = policy().shares, batch = own.batch,
  is_tenant_paused = terms.is_paused, cap_reached = is_parked and not terms.is_paused and terms.max_in_flight or nil})
