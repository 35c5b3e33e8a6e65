-- A job's start and its end.

-- Keeps a chord's keys. They start to expire only when none of its jobs is left, however long the backlog.
local function keep_chord(group)
  local is_needed = counted(CHORDS, group) > 0
  for _, suffix in ipairs({'', '.s', '.t', '.j', '.d'}) do
    local key = chord_key(group, suffix)
    -- The header is also what GroupResult.save() writes, so it stays as long as results do. Nobody forgets the others.
    local ttl = is_needed and 0 or (result_ttl() > 0 or suffix == '') and result_ttl() or 86400
    if ttl == 0 then redis.call('PERSIST', key) else redis.call('EXPIRE', key, ttl) end
  end
end

local function count_in_chords(groups, by)
  for _, group in ipairs(groups) do
    count(CHORDS, group, by)
    keep_chord(group)
  end
end

-- Returns the batch of a job that is about to be admitted. A signal's handler may have given it another tenant.
local function batch_for(job)
  local batch = batch_of(job.batch)
  return batch and batch.tenant == job.tenant and batch or nil
end

local function lane_of(job)
  local batch = batch_for(job)
  return batch and (batch.is_moved or batch.feeder) and batch.lane
    or job.lane or policy().lanes[string.match(job.need, '^%a+:(.*)')] or 'default'
end

local function count_in_batch(batch, queue, need)
  batch.jobs, batch.label = batch.jobs + 1, batch.label or queue .. ':' .. need
end

-- Adds a job to the queue. `refusal_of` is given the job and its lane, and returns a refusal if there is no room.
local function admit(job, refusal_of)
  local known = job.digest and redis.call('GET', digest_key(job.id))
  if known and known ~= job.digest then return 'conflict' end
  if known or redis.call('EXISTS', job_key(job.id), v1_job_key(job.id)) > 0 then return 'duplicate' end
  local need, delay_ms, outcome = job.need, job.delay_ms, outcome_of(job.id)
  if outcome == 'REVOKED' and string.find(job.followers or '', 'revoked') then
    -- It was revoked before it came, and its followers do not know yet. Telling them twice does no harm.
    need, delay_ms, job.batch = 'settled:revoked', 0, nil
  elseif outcome then
    return 'duplicate'
  end

  local key, sequence = job_key(job.id), next_sequence() * (job.goes_first and -1 or 1)
  local lane = lane_of(job)
  local is_work = not is_follow_up(need)
  local refusal = is_work and refusal_of and refusal_of(job, lane)
  if refusal then return refusal end

  local fields = {'message', ARGV[job.message], 'queue', job.queue, 'lane', lane, 'need', need, 'tenant', job.tenant,
    'sequence', sequence, 'since', now_ms() + delay_ms}
  local batch = is_work and batch_for(job)
  if batch then
    append(fields, 'batch', batch.id)
    count_in_batch(batch, job.queue, need)
  end
  if job.followers then append(fields, 'followers', job.followers) end
  if job.notice then append(fields, 'notice', job.notice) end
  if job.chords then append(fields, 'chords', cjson.encode(job.chords)) end
  if job.groups then
    append(fields, 'groups', cjson.encode(job.groups))
    for _, group in ipairs(job.groups) do count(GROUPS, group, 1) end
  end
  if is_work then
    append(fields, 'bytes', #ARGV[job.message])
    count_in_flow(lane, job.tenant, #ARGV[job.message], 1)
  end
  if is_work and job.size then append(fields, 'size', cjson.encode(job.size)) end
  if is_work and job.expires_ms then
    append(fields, 'expires', now_ms() + job.expires_ms)
    redis.call('ZADD', EXPIRING, now_ms() + job.expires_ms, job.id)
  end
  redis.call('HSET', key, unpack(fields))
  if job.digest then
    redis.call('SET', digest_key(job.id), job.digest)
    -- An earlier job with this key may have been run again.
    redis.call('DEL', retry_key(job.id))
  end
  if job.chords then count_in_chords(job.chords, 1) end
  count_in_backlog(job.queue, 1)
  count(TOTALS, 'accepted', 1)
  make_waiting(job.id, place_at(job.queue, lane, need, job.tenant, batch and batch.id), sequence, delay_ms)
  return 'accepted'
end

local function leave_batch(id, batch_id)
  local batch = batch_of(batch_id)
  if not batch then return nil end
  batch.jobs = batch.jobs - 1
  set_member(started_key(batch_id), id, false)
  return batch
end

-- Removes a job's record, and returns its batch. Its idempotency key is remembered for as long as its result.
local function remove_job(id)
  local job = redis.call('HMGET', job_key(id), 'queue', 'chords', 'streams', 'lane', 'tenant', 'bytes', 'expires',
    'notice', 'groups', 'batch')
  if not job[1] then return end
  local is_kept = job[8] and not cjson.decode(job[8]).url
  if job[8] then redis.call('ZADD', is_kept and UNSETTLED or WEBHOOKS, now_ms(), is_kept and id or job[8]) end
  leave_flow(id, unpack(job, 4, 7))
  if job[3] then
    -- For readers that are behind. A later one gets the answer from the result, or from what a gateway has kept.
    local seconds = is_kept and 86400 or 60
    redis.call('EXPIRE', segments_key(id), math.min(result_ttl() > 0 and result_ttl() or seconds, seconds))
  end
  redis.call('DEL', job_key(id))
  count_in_backlog(job[1], -1)
  if job[2] then count_in_chords(cjson.decode(job[2]), -1) end
  local is_held = job[9] and leave_groups(id, cjson.decode(job[9]))
  if result_ttl() > 0 and not is_held then redis.call('EXPIRE', digest_key(id), result_ttl()) end
  return leave_batch(id, job[10])
end
