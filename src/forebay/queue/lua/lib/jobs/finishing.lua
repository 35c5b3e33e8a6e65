-- A finish: leased -> gone, or back to waiting.
--
-- All that a job leaves behind is committed here or not at all: results, the jobs that follow it, its place in
-- a chord and its dead letter. The fence is the lease's token, so sending the call twice changes nothing.
-- uses: memory accounts usage stock workers dead_letters

-- Longer than a producer goes on sending a job whose reply it lost.
local ENDED_SECONDS = 300
-- A child's parent may run again much later.
local CHILD_ENDED_SECONDS = 86400
local NONE = {}
-- What a batch's row has failed of, by its outcome, if it leaves no dead letter.
local CAUSES = {revoked = 'cancelled', failure = 'failure'}

local tokens = {}

local function holds(lease) return tokens[lease.id] == lease.token end

-- Stores a segment, but only right after the one before it, so neither a repeated call nor a lost write garbles a text.
local function add_segment(piece)
  local key, run = segments_key(piece.id), call.worker .. '/' .. piece.token
  if piece.number == 0 and redis.call('LINDEX', key, 0) ~= run then
    redis.call('DEL', key)
    redis.call('RPUSH', key, run)
  end
  if redis.call('LLEN', key) == piece.number + 1 and redis.call('LINDEX', key, 0) == run then
    redis.call('RPUSH', key, ARGV[piece.payload])
    if job_of(piece.id) and not job_of(piece.id).streams then
      job_of(piece.id).streams = true
      save_job(piece.id)
    end
    redis.call('PUBLISH', key, '')
  end
end

-- Counts a chord's part. The keys and their format are Celery's own, which its producer and its join both rely on.
local function count_chord_part(part)
  if redis.call('SADD', chord_key(part.group, '.d'), part.member) == 0 then return end
  redis.call('ZADD', chord_key(part.group, '.j'), part.index, ARGV[part.payload])
  local size = redis.call('MGET', chord_key(part.group, '.s'), chord_key(part.group, '.t'))
  if size[1] and redis.call('ZCARD', chord_key(part.group, '.j')) == size[1] + (size[2] or 0) then admit(part.join) end
  keep_chord(part.group)
end

local function apply(commit)
  local id = commit.id
  if commit.error then add_letter_of_job(id, ARGV[commit.error], commit.attempts, commit.deaths, commit.cause) end
  if commit.outcome then count(TOTALS, commit.outcome, 1) end
  for _, group in ipairs(commit.chord_additions or NONE) do redis.call('INCR', chord_key(group, '.t')) end
  for _, suffix in ipairs(commit.joined_chord and {'.s', '.t', '.j', '.d'} or NONE) do
    redis.call('UNLINK', chord_key(commit.joined_chord, suffix))
  end
  for _, job in ipairs(commit.jobs or NONE) do
    -- The message does not name a delay_many, and a retry belongs to it too.
    if job.id == id and not job.groups and job_of(id) then job.groups = job_of(id).groups end
  end
  -- Removed first, because a retry or a replacement is admitted under the same id.
  local had_digest = job_of(id) and job_of(id).has_digest or nil
  local batch = remove_job(id)
  for whose, payload in pairs(commit.others_results or NONE) do store_result(whose, ARGV[payload]) end
  if commit.result then
    store_result(id, ARGV[commit.result])
  else
    local most = commit.is_a_child and CHILD_ENDED_SECONDS or ENDED_SECONDS
    local seconds = result_ttl() > 0 and math.min(result_ttl(), most) or most
    redis.call('SET', ended_key(id), commit.outcome or '', 'EX', seconds)
  end
  for _, job in ipairs(commit.jobs or NONE) do
    job.batch = job.id == id and batch and batch.id or nil
    if admit(job) == 'accepted' and job.id == id then
      redis.call('PERSIST', digest_key(id))
      job_of(id).has_digest = job_of(id).has_digest or had_digest
      if batch_for(job) then batch = nil end
    end
  end
  if batch then end_row(batch, id, commit.cause or CAUSES[commit.outcome or '']) end
  for _, part in ipairs(commit.chord_parts or NONE) do count_chord_part(part) end
end

local fenced, ended = {}, {}

local function end_job(commit)
  if not holds(commit) then
    fenced[#fenced + 1] = commit.token
  else
    tokens[commit.id] = nil
    if commit.is_a_task then uncount_task(commit.id) end
    if commit.delay_ms then
      if commit.attempts > 0 and job_of(commit.id) then job_of(commit.id).attempts = commit.attempts end
      if commit.deaths > 0 then note_death(commit.id, true) end
      put_back_after_run(commit.id, commit.delay_ms)
    else
      apply(commit)
    end
    ended[#ended + 1] = commit.id
  end
end

local function end_jobs()
  for _, commit in ipairs(call.commits) do end_job(commit) end
end

-- Reads the leases that the call names, and all that the end of their jobs will need.
local function read_leases()
  local named, ending = {}, {}
  for i, commit in ipairs(call.commits) do named[i], ending[i] = commit.id, commit.id end
  for _, list in ipairs({call.notes, call.pieces}) do
    for _, lease in ipairs(list) do named[#named + 1] = lease.id end
  end
  for i, token in ipairs(call_for_all('HMGET', leases_key(call.worker), named)) do tokens[named[i]] = token end
  read_jobs(named)
  expect_results(ending)
end

-- Returns the tokens that the fence turned away.
local function finish()
  -- The removal of the permits is a first write that takes no memory.
  if call.releases[1] then has_written = true else allow_oom() end
  read_leases()
  release(call.worker, call.releases, call.uses)
  for _, note in ipairs(call.notes) do
    if holds(note) then store_result(note.id, ARGV[note.payload]) end
  end
  for _, piece in ipairs(call.pieces) do
    if holds(piece) then add_segment(piece) end
  end
  -- If one commit fails, those before it must not be applied a second time.
  local is_done, failure = pcall(end_jobs)
  call_for_all('HDEL', leases_key(call.worker), ended)
  if not is_done then error(failure, 0) end
  line_up()
  for need, growth in pairs(call.growth) do note_growth(need, unpack(growth)) end
  return fenced
end
