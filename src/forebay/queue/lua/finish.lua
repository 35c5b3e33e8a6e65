-- finish: leased -> gone, or back to waiting. Returns the tokens that the fence turned away.
--
-- All that a job leaves behind is committed here or not at all: results, the jobs that follow it, and its
-- place in a chord. The fence is the lease's token, so sending the call twice changes nothing.

take_step()
local worker, leases = call.worker, leases_key(call.worker)

for _, permit in ipairs(call.releases) do release(worker, permit) end

for _, note in ipairs(call.notes) do
  if redis.call('HGET', leases, note.id) == note.token then store_result(note.id, ARGV[note.payload], call.ttl) end
end

-- The keys and their format are Celery's own, which the chord's producer and its join both rely on.
local function count_chord_part(part)
  local parts, counted = part.key .. '.j', part.key .. '.d'
  if redis.call('SADD', counted, part.member) == 0 then return end
  redis.call('ZADD', parts, part.index, ARGV[part.payload])
  local have = redis.call('ZCARD', parts)
  local size = redis.call('MGET', part.key .. '.s', part.key .. '.t')
  if part.ttl > 0 then
    for _, suffix in ipairs({'.j', '.d', '.s', '.t'}) do redis.call('EXPIRE', part.key .. suffix, part.ttl) end
  end
  if size[1] and have == size[1] + (size[2] or 0) then admit(part.join) end
end

local fenced = {}
for _, ending in ipairs(call.endings) do
  local id = ending.id
  if redis.call('HGET', leases, id) ~= ending.token then
    fenced[#fenced + 1] = ending.token
  else
    redis.call('HDEL', leases, id)
    if ending.delay_ms then
      if ending.attempts > 0 then redis.call('HSET', job_key(id), 'attempts', ending.attempts) end
      put_back(id, ending.delay_ms)
    else
      -- Removed first, because a retry or a replacement is admitted under the same id.
      remove_job(id, ending.queue, call.ttl)
      for _, result in ipairs(ending.results) do store_result(result.id, ARGV[result.payload], call.ttl) end
      for _, job in ipairs(ending.jobs) do admit(job) end
      for _, part in ipairs(ending.chord_parts) do count_chord_part(part) end
    end
  end
end

wake_workers(worker)
return fenced
