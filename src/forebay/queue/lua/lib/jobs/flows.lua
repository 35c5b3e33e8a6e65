-- What counts against the queue's capacity, and which jobs could be evicted to make room.

local function count_in_backlog(queue, by)
  count(BACKLOG, '*', by)
  count(BACKLOG, queue, by)
end

local function count_in_flow(lane, tenant, bytes, by)
  local flow = lane .. ':' .. tenant
  count(FLOWS, '*', by)
  count(FLOWS, flow, by)
  count(FLOW_BYTES, '*', by * bytes)
  count(FLOW_BYTES, flow, by * bytes)
end

-- These jobs carry out part of another job's commit. Callers would wait for ever without them.
local is_follow_up = memoize(function(need)
  local kind = string.match(need, '^suspect:(%a+)') or string.match(need, '^%a+')
  return kind == 'settled' or kind == 'own'
end)

-- Ranks a tenant by when its last sheddable job would finish. Waiting tenants have about the same virtual time.
local function rank_for_eviction(tenant)
  local size = counted(SHED_SIZES, tenant)
  if size > 0 then
    redis.call('ZADD', SHED, size / terms_of(tenant).weight, tenant)
  else
    redis.call('ZREM', SHED, tenant)
  end
end

local function make_evictable(id, job)
  if redis.call('ZADD', evictable_key(job.tenant), job.sequence, id) == 0 then return end
  job.shed = math.ceil(select(2, estimate(job.size, {})))
  save_job(id)
  count(SHED_SIZES, job.tenant, job.shed)
  rank_for_eviction(job.tenant)
end

local function spare_from_eviction(id, tenant)
  if redis.call('ZREM', evictable_key(tenant), id) == 0 then return end
  count(SHED_SIZES, tenant, -(job_of(id) and job_of(id).shed or 0))
  rank_for_eviction(tenant)
end

-- Stops counting a job that has its outcome, though it may stay a while to tell its chain or chord.
local function leave_flow(id, job)
  if not is_follow_up(job.need) then count_in_flow(job.lane, job.tenant, job.bytes, -1) end
  if job.expires then redis.call('ZREM', EXPIRING, id) end
  if job.lane == 'sheddable' then spare_from_eviction(id, job.tenant) end
end
