-- Dead letters. They share four keys, and are bounded in age, number and size.

local DEAD_KEYS = {DEAD, DEAD_FACTS, DEAD_MESSAGES, DEAD_BYTES}

local function drop_letter(id)
  if redis.call('ZREM', DEAD, id) == 0 then return false end
  redis.call('DECRBY', DEAD_BYTES, redis.call('HSTRLEN', DEAD_FACTS, id) + redis.call('HSTRLEN', DEAD_MESSAGES, id))
  redis.call('HDEL', DEAD_FACTS, id)
  redis.call('HDEL', DEAD_MESSAGES, id)
  if redis.call('EXISTS', DEAD) == 0 then redis.call('DEL', unpack(DEAD_KEYS)) end
  return true
end

local function trim_letters()
  for _ = 1, 1000 do
    local oldest = redis.call('ZRANGE', DEAD, 0, 0, 'WITHSCORES')
    local is_over = oldest[1] and (oldest[2] + keeping().dead_seconds * 1000 <= now_ms()
      or redis.call('ZCARD', DEAD) > keeping().dead_jobs
      or tonumber(redis.call('GET', DEAD_BYTES) or 0) > keeping().dead_bytes)
    if not is_over then return end
    drop_letter(oldest[1])
  end
end

local function add_letter(id, facts, message)
  drop_letter(id)
  facts.size = #message
  -- One message must not push out all the other letters.
  if #message > keeping().dead_bytes / 2 then message = '' end
  local encoded = cjson.encode(facts)
  redis.call('ZADD', DEAD, now_ms(), id)
  redis.call('HSET', DEAD_FACTS, id, encoded)
  redis.call('HSET', DEAD_MESSAGES, id, message)
  redis.call('INCRBY', DEAD_BYTES, #encoded + #message)
  -- So that they also go when no worker is left to trim them.
  for _, key in ipairs(DEAD_KEYS) do redis.call('PEXPIRE', key, math.ceil(keeping().dead_seconds * 1000)) end
  trim_letters()
end

-- Adds a job's dead letter. `error` is JSON that only Python reads, and `attempts` add to those in the job's record.
local function add_letter_of_job(id, error, attempts, deaths, cause)
  local job = job_of(id)
  if not job then return end
  local need = string.gsub(job.need, '^suspect:', '')
  add_letter(id, {queue = job.queue, lane = job.lane, tenant = job.tenant, need = need,
    attempts = (job.attempts or 0) + attempts, deaths = (job.deaths or 0) + deaths, error = error, batch = job.batch,
    cause = job.batch and cause, notice = job.notice}, messages_of({id})[1])
end
