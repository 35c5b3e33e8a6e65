-- A job's start and its end.

-- Celery writes `status` first, so the first bytes tell an outcome from a note of progress.
local FINAL = {SUCCESS = 'SUCCESS', FAILURE = 'FAILURE', REVOKED = 'REVOKED'}

local function outcome_of(id)
  return FINAL[string.match(redis.call('GETRANGE', result_key(id), 0, 23), '^{"status": ?"(%u+)"')]
end

-- An outcome, once stored, never changes.
local function store_result(id, payload)
  if outcome_of(id) then return end
  local key, ttl = result_key(id), result_ttl()
  if ttl > 0 then redis.call('SET', key, payload, 'EX', ttl) else redis.call('SET', key, payload) end
  redis.call('PUBLISH', key, payload)
end

-- A chord's keys start to expire only when none of its jobs is left, however long the backlog ahead of them.
local function keep_chord(group)
  local is_needed = redis.call('HEXISTS', CHORDS, group) == 1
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

local function admit(job)
  local known = job.digest and redis.call('GET', digest_key(job.id))
  if known and known ~= job.digest then return 'conflict' end
  if known or redis.call('EXISTS', job_key(job.id)) == 1 then return 'duplicate' end
  local need, delay_ms, outcome = job.need, job.delay_ms, outcome_of(job.id)
  if outcome == 'REVOKED' and string.find(job.followers or '', 'revoked') then
    -- It was revoked before it came, and its followers do not know yet. Telling them twice does no harm.
    need, delay_ms = 'settled:revoked', 0
  elseif outcome then
    return 'duplicate'
  end

  local key, sequence = job_key(job.id), redis.call('INCR', SEQUENCE)
  redis.call('HSET', key, 'message', ARGV[job.message], 'queue', job.queue, 'lane', job.lane,
    'need', need, 'tenant', job.tenant, 'sequence', sequence, 'since', now_ms() + delay_ms)
  if job.digest then redis.call('SET', digest_key(job.id), job.digest) end
  if job.followers then redis.call('HSET', key, 'followers', job.followers) end
  if job.chords then
    redis.call('HSET', key, 'chords', cjson.encode(job.chords))
    count_in_chords(job.chords, 1)
  end
  count(BACKLOG, job.queue, 1)
  add_to_total('accepted')
  make_waiting(job.id, job.queue, job.lane, need, job.tenant, sequence, delay_ms)
  return 'accepted'
end

-- A job's key is remembered for as long as its result.
local function remove_job(id)
  local job = redis.call('HMGET', job_key(id), 'queue', 'chords', 'streams')
  if not job[1] then return end
  -- For readers that are behind. A later one gets the answer from the result.
  if job[3] then redis.call('EXPIRE', pieces_key(id), math.min(result_ttl() > 0 and result_ttl() or 60, 60)) end
  redis.call('DEL', job_key(id))
  count(BACKLOG, job[1], -1)
  if job[2] then count_in_chords(cjson.decode(job[2]), -1) end
  if result_ttl() > 0 then redis.call('EXPIRE', digest_key(id), result_ttl()) end
end
