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

local is_unheard_of = {}

-- Finds out with one command that some jobs are all new, which they mostly are.
local function expect_jobs(jobs)
  local ids, keys = {}, {V1_BACKLOG}
  for i, job in ipairs(jobs) do
    ids[i], keys[#keys + 1] = job.id, job_key(job.id)
    if job.digest then keys[#keys + 1] = digest_key(job.id) end
  end
  if are_all_absent(ids, keys) then is_unheard_of = set_of(ids) end
end

-- Adds a job to the queue. `refusal_of` is given the job and its lane, and returns a refusal if there is no room.
local function admit(job, refusal_of)
  if not is_unheard_of[job.id] then
    local known = job.digest and redis.call('GET', digest_key(job.id))
    if known and known ~= job.digest then return 'conflict' end
    if known or job_of(job.id) or redis.call('EXISTS', v1_job_key(job.id)) == 1 then return 'duplicate' end
  end
  local need, delay_ms, outcome = job.need, job.delay_ms, outcome_of(job.id)
  if outcome == 'REVOKED' and string.find(job.followers or '', 'revoked') then
    -- It was revoked before it came, and its followers do not know yet. Telling them twice does no harm.
    need, delay_ms, job.batch = 'settled:revoked', 0, nil
  elseif outcome then
    return 'duplicate'
  end

  local sequence, lane, is_work = next_sequence() * (job.goes_first and -1 or 1), lane_of(job), not is_follow_up(need)
  local refusal = is_work and refusal_of and refusal_of(job, lane)
  if refusal then return refusal end

  local batch, message = is_work and batch_for(job), ARGV[job.message]
  local new = {queue = job.queue, lane = lane, need = need, tenant = job.tenant, sequence = sequence,
    since = now_ms() + delay_ms, bytes = #message, size = is_work and job.size or nil,
    batch = batch and batch.id or nil, groups = job.groups}
  new.followers, new.notice, new.chords = job.followers, job.notice, job.chords
  is_unheard_of[job.id] = nil
  put_job(job.id, new, message)
  if batch then count_in_batch(batch, job.queue, need) end
  for i = 1, job.groups and #job.groups or 0 do count(GROUPS, job.groups[i], 1) end
  if is_work then count_in_flow(lane, job.tenant, #message, 1) end
  if is_work and job.expires_ms then
    new.expires, has_new_job = now_ms() + job.expires_ms, true
    redis.call('ZADD', EXPIRING, new.expires, job.id)
  end
  if job.digest then
    new.has_digest = true
    redis.call('SET', digest_key(job.id), job.digest)
    -- An earlier job with this key may have been run again.
    redis.call('DEL', retry_key(job.id))
  end
  if job.chords then count_in_chords(job.chords, 1) end
  count_in_backlog(job.queue, 1)
  count(TOTALS, 'accepted', 1)
  make_waiting(job.id, new, place_at(job.queue, lane, need, job.tenant, new.batch), delay_ms, true)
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
  local job = job_of(id)
  if not job then return end
  local is_kept = job.notice and not cjson.decode(job.notice).url
  if job.notice then redis.call('ZADD', is_kept and UNSETTLED or WEBHOOKS, now_ms(), is_kept and id or job.notice) end
  leave_flow(id, job)
  if job.streams then
    -- For readers that are behind. A later one gets the answer from the result, or from what a gateway has kept.
    local seconds = is_kept and 86400 or 60
    redis.call('EXPIRE', segments_key(id), math.min(result_ttl() > 0 and result_ttl() or seconds, seconds))
  end
  if job.has_children then redis.call('UNLINK', children_key(id)) end
  put_job(id, false)
  count_in_backlog(job.queue, -1)
  if job.chords then count_in_chords(job.chords, -1) end
  local is_held = job.groups and leave_groups(id, job.groups)
  if job.has_digest and result_ttl() > 0 and not is_held then redis.call('EXPIRE', digest_key(id), result_ttl()) end
  return leave_batch(id, job.batch)
end
