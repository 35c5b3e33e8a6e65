-- finish: leased -> gone, or back to waiting. Returns the tokens that the fence turned away.
--
-- All that a job leaves behind is committed here or not at all: results, the jobs that follow it, its place in
-- a chord and its dead letter. The fence is the lease's token, so sending the call twice changes nothing.
-- uses: memory accounts usage stock workers dead_letters

-- Longer than a producer goes on sending a job whose reply it lost.
local ENDED_SECONDS = 300
-- A child's parent may run again much later.
local CHILD_ENDED_SECONDS = 86400
local NONE = {}

allow_oom()
take_step()
local worker, leases = call.worker, leases_key(call.worker)

local named = {}
for _, list in ipairs({call.notes, call.pieces, call.endings}) do
  for _, lease in ipairs(list) do named[#named + 1] = lease.id end
end
local tokens = call_for_all('HMGET', leases, named)

local function holds(lease) return tokens[lease.id] == lease.token end

release(worker, call.releases, call.uses)

for _, note in ipairs(call.notes) do
  if holds(note) then store_result(note.id, ARGV[note.payload]) end
end

-- Stores a segment, but only right after the one before it, so neither a repeated call nor a lost write garbles a text.
local function add_segment(piece)
  local key, run = segments_key(piece.id), worker .. '/' .. piece.token
  if piece.number == 0 and redis.call('LINDEX', key, 0) ~= run then
    redis.call('DEL', key)
    redis.call('RPUSH', key, run)
  end
  if redis.call('LLEN', key) == piece.number + 1 and redis.call('LINDEX', key, 0) == run then
    redis.call('RPUSH', key, ARGV[piece.payload])
    redis.call('HSET', job_key(piece.id), 'streams', 1)
    redis.call('PUBLISH', key, '')
  end
end

for _, piece in ipairs(call.pieces) do
  if holds(piece) then add_segment(piece) end
end

-- Counts a chord's part. The keys and their format are Celery's own, which its producer and its join both rely on.
local function count_chord_part(part)
  if redis.call('SADD', chord_key(part.group, '.d'), part.member) == 0 then return end
  redis.call('ZADD', chord_key(part.group, '.j'), part.index, ARGV[part.payload])
  local size = redis.call('MGET', chord_key(part.group, '.s'), chord_key(part.group, '.t'))
  if size[1] and redis.call('ZCARD', chord_key(part.group, '.j')) == size[1] + (size[2] or 0) then admit(part.join) end
  keep_chord(part.group)
end

local function commit(ending)
  local id = ending.id
  if ending.error then add_letter_of_job(id, ARGV[ending.error], ending.attempts, ending.deaths) end
  if ending.outcome then count(TOTALS, ending.outcome, 1) end
  for _, group in ipairs(ending.chord_additions or NONE) do redis.call('INCR', chord_key(group, '.t')) end
  for _, suffix in ipairs(ending.joined_chord and {'.s', '.t', '.j', '.d'} or NONE) do
    redis.call('UNLINK', chord_key(ending.joined_chord, suffix))
  end
  for _, job in ipairs(ending.jobs or NONE) do
    -- The message does not name a delay_many, and a retry belongs to it too.
    local groups = job.id == id and not job.groups and redis.call('HGET', job_key(id), 'groups')
    if groups then job.groups = cjson.decode(groups) end
  end
  -- Removed first, because a retry or a replacement is admitted under the same id.
  remove_job(id)
  for whose, payload in pairs(ending.others_results or NONE) do store_result(whose, ARGV[payload]) end
  if ending.result then
    store_result(id, ARGV[ending.result])
  else
    local most = ending.is_a_child and CHILD_ENDED_SECONDS or ENDED_SECONDS
    local seconds = result_ttl() > 0 and math.min(result_ttl(), most) or most
    redis.call('SET', ended_key(id), ending.outcome or '', 'EX', seconds)
  end
  for _, job in ipairs(ending.jobs or NONE) do
    if admit(job) == 'accepted' and job.id == id then redis.call('PERSIST', digest_key(id)) end
  end
  for _, part in ipairs(ending.chord_parts or NONE) do count_chord_part(part) end
end

local fenced, ended = {}, {}

local function end_job(ending)
  if not holds(ending) then
    fenced[#fenced + 1] = ending.token
  else
    tokens[ending.id] = nil
    if ending.is_a_task then uncount_task(ending.id) end
    if ending.delay_ms then
      if ending.attempts > 0 then redis.call('HSET', job_key(ending.id), 'attempts', ending.attempts) end
      if ending.deaths > 0 then note_death(ending.id, true) end
      put_back_after_run(ending.id, ending.delay_ms)
    else
      commit(ending)
    end
    ended[#ended + 1] = ending.id
  end
end

-- If one ending fails, those before it must not be committed a second time.
local is_done, failure = pcall(function()
  for _, ending in ipairs(call.endings) do end_job(ending) end
end)
call_for_all('HDEL', leases, ended)
if not is_done then error(failure, 0) end
for need, growth in pairs(call.growth) do note_growth(need, unpack(growth)) end
wake_workers(worker)
return fenced
