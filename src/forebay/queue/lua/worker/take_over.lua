-- take_over: a job of format 1 -> waiting or delayed here. Returns how many it moved, or nil if there are none.
--
-- Each job moves in one step, so this can be cut off and run again at any point. It keeps format 1's own keys in order,
-- since old producers and workers may still be using them. What an old worker holds is left to it while one is alive.
-- uses: end_unrun

local MOST = 250
local OLD_WORKERS = V1 .. 'workers'

if redis.call('EXISTS', V1_BACKLOG, OLD_WORKERS) == 0 then return nil end
allow_oom()
local moved = 0

local function leave_old_counts(id, queue, lane, tenant, bytes, shed)
  count(V1_BACKLOG, queue, -1)
  for _, flow in ipairs(bytes and {'*', lane .. ':' .. tenant} or {}) do
    count(V1 .. 'flows', flow, -1)
    count(V1 .. 'flows:bytes', flow, -bytes)
  end
  redis.call('ZREM', V1 .. 'expiring', id)
  if lane == 'sheddable' and redis.call('ZREM', V1 .. 'evictable:' .. tenant, id) == 1 then
    count(V1 .. 'shed:sizes', tenant, -(shed or 0))
    if redis.call('EXISTS', V1 .. 'evictable:' .. tenant) == 0 then redis.call('ZREM', V1 .. 'shed', tenant) end
  end
end

local NUMBERS = set_of({'sequence', 'since', 'expires', 'attempts', 'deaths', 'deaths_at_rest', 'shed'})
local IN_JSON = set_of({'size', 'chords', 'groups'})

-- Returns an old job's record in the present form, with its message and its children apart, and whether it counted
-- against the capacity.
local function read_old_job(id)
  local flat, job, children = redis.call('HGETALL', v1_job_key(id)), {}, {}
  for i = 1, #flat, 2 do
    local name, value = flat[i], flat[i + 1]
    if string.find(name, '^child:') then
      append(children, string.sub(name, #'child:' + 1), value)
    else
      job[name] = NUMBERS[name] and tonumber(value) or IN_JSON[name] and cjson.decode(value) or value
    end
  end
  local message, is_counted = job.message, job.bytes ~= nil
  job.message, job.bytes, job.has_children = nil, message and #message, children[1] and true
  job.has_digest = redis.call('EXISTS', digest_key(id)) == 1 or nil
  return job, message, children, is_counted
end

local function move(id, delay_ms)
  moved = moved + 1
  local job, message, children, is_counted = read_old_job(id)
  local queue, need = job.queue, job.need
  if not queue then return end
  leave_old_counts(id, queue, job.lane, job.tenant, is_counted and job.bytes, job.shed)
  redis.call('DEL', v1_job_key(id))
  -- An old producer that sends a job again does not see that it has moved.
  if job_of(id) then return job.chords and count_in_chords(job.chords, -1) end
  put_job(id, job, message)
  call_for_all('HSET', children_key(id), children)
  local batch = not is_follow_up(need) and batch_of(job.batch)
  if batch and not batch.ended_at and batch.tenant == job.tenant then
    count_in_batch(batch, queue, need)
    job.expires = nil
  else
    job.batch = nil
  end
  if not is_follow_up(need) then count_in_flow(job.lane, job.tenant, job.bytes, 1) end
  count_in_backlog(queue, 1)
  -- It was revoked from here while it waited there.
  if outcome_of(id) and not is_follow_up(need) then return end_unrun(id, 'revoked', 'revoked') end
  -- Its batch was stopped meanwhile.
  if batch and batch.ended_at then return remove_job(id) end
  put_back(id, delay_ms)
end

local function move_line(queue, lane, need, tenant)
  local group = group_of(queue, lane, need)
  local line, tenants = V1 .. 'line:' .. group .. ':' .. tenant, V1 .. 'tenants:' .. group
  for _, id in ipairs(moved < MOST and redis.call('ZRANGE', line, 0, MOST - moved - 1) or {}) do
    redis.call('ZREM', line, id)
    count(V1 .. 'depths', lane .. ':' .. subject_of(need), -1)
    count_in_tally(queue, -1)
    move(id, 0)
  end
  if redis.call('EXISTS', line) == 1 then return end
  redis.call('ZREM', tenants, tenant)
  redis.call('SREM', V1 .. 'parked:' .. tenant, group)
  if redis.call('EXISTS', tenants) == 0 then redis.call('ZREM', V1 .. 'needs:' .. queue .. ':' .. lane, need) end
end

local function each_old_line(queue, lane, visit)
  for _, need in ipairs(redis.call('ZRANGE', V1 .. 'needs:' .. queue .. ':' .. lane, 0, MOST)) do
    for _, tenant in ipairs(redis.call('ZRANGE', V1 .. 'tenants:' .. group_of(queue, lane, need), 0, MOST)) do
      if moved >= MOST then return end
      visit(queue, lane, need, tenant)
    end
  end
end

-- Takes the leases of the old workers, and drops their stock. One that wakes up is fenced, and joins again.
local function remove_old_workers()
  for _, worker in ipairs(redis.call('ZRANGE', OLD_WORKERS, 0, -1)) do
    local keys = V1 .. 'worker:' .. worker
    for _, id in ipairs(redis.call('HKEYS', keys .. ':leases')) do move(id, 0) end
    for _, ask in ipairs(redis.call('HVALS', keys .. ':asks')) do
      local lane, need, tenant = unpack(cjson.decode(ask))
      local group = group_of('', lane, need)
      count(V1 .. 'depths', lane .. ':' .. subject_of(need), -1)
      redis.call('DEL', V1 .. 'line:' .. group .. ':' .. tenant, V1 .. 'tenants:' .. group, V1 .. 'needs::' .. lane)
    end
    for _, suffix in ipairs({':leases', ':permits', ':asks', ':grants', ':stops'}) do redis.call('DEL', keys .. suffix) end
  end
  for name in string.gmatch('workers steps reports graced seats wants watched flying hungry starved batches unread '
    .. 'stock stock:sizes stock:plain stock:lanes', '%S+') do
    redis.call('DEL', V1 .. name)
  end
end

if redis.call('ZCOUNT', OLD_WORKERS, now_ms(), '+inf') == 0 then remove_old_workers() end
for _, lane in ipairs(LANES) do
  for _, queue in ipairs(redis.call('HKEYS', V1_BACKLOG)) do each_old_line(queue, lane, move_line) end
end
local delayed = moved < MOST and redis.call('ZPOPMIN', V1 .. 'delayed', MOST - moved) or {}
for i = 1, #delayed, 2 do move(delayed[i], delayed[i + 1] - now_ms()) end
wake_workers()
return moved
