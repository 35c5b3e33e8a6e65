-- renew: extends all of one worker's leases and permits, and takes back those of workers that fell silent.
-- Returns the milliseconds until it should run again, or -1, the jobs that failed as killers, and 1 if the stock was
-- wrong and has been counted again.
-- uses: accounts usage stock workers recount dead_letters end_unrun

local DEATHS_OF_A_KILLER = 4
-- A suspended suspect is not to blame, unless each of its runs sends a new killer. This ends that loop.
local MOST_DEATHS_WHILE_SUSPENDED = 20
local SAMPLE_MS, KEPT_SAMPLES = 2000, 32

allow_oom()
local now, was_miscounted = now_ms(), recount_stock()
local deadline = tonumber(redis.call('ZSCORE', WORKERS, call.worker))

-- If this worker's own hold lapsed and nobody noticed, it was probably Redis that was away. Those whose hold
-- ran out meanwhile, or is about to, get the time to come back: once, or a dead one's jobs might never return.
if call.was_away or (deadline and deadline < now) then
  for _, worker in ipairs(redis.call('ZRANGE', WORKERS, '-inf', now + call.hold_ms / 2, 'BYSCORE')) do
    if redis.call('SADD', GRACED, worker) == 1 then redis.call('ZADD', WORKERS, now + call.hold_ms, worker) end
  end
end
if deadline then
  redis.call('ZADD', WORKERS, now + call.hold_ms, call.worker)
  redis.call('SREM', GRACED, call.worker)
  redis.call('HSET', REPORTS, call.worker, ARGV[call.report])
end

local killers = {}

local function count_deaths(worker)
  local leases, suspect_slot = redis.call('HGETALL', leases_key(worker)), redis.call('HGET', SUSPECT_SLOTS, worker)
  for i = 1, #leases, 2 do
    local id, was_running = leases[i], leases[i + 1] == suspect_slot
    local deaths = note_death(id, was_running)
    local job, was_at_rest = job_of(id), deaths >= DEATHS_OF_A_SUSPECT and not was_running
    if was_at_rest then
      add(job, 'deaths_at_rest', 1)
      save_job(id)
    end
    if deaths >= DEATHS_OF_A_KILLER or (was_at_rest and job.deaths_at_rest >= MOST_DEATHS_WHILE_SUSPENDED) then
      end_lease(worker, id)
      if has_ended_unrun(job.need) then
        remove_job(id)
      else
        add_letter_of_job(id, ARGV[call.error], 0, 0, 'killed')
        end_unrun(id, 'killed', call.reason)
        killers[#killers + 1] = id
      end
    end
  end
end

for _, worker in ipairs(redis.call('ZRANGE', WORKERS, '-inf', now, 'BYSCORE')) do
  if redis.call('SISMEMBER', GRACED, worker) == 0 then count_deaths(worker) end
  remove_worker(worker)
end
wake_workers()
trim_letters()

local newest = redis.call('LINDEX', SAMPLES, 0)
if not newest or math.abs(now - cjson.decode(newest)[1]) >= SAMPLE_MS then
  redis.call('LPUSH', SAMPLES, cjson.encode({now, redis.call('HGETALL', TOTALS)}))
  redis.call('LTRIM', SAMPLES, 0, KEPT_SAMPLES - 1)
end

local soonest = redis.call('ZRANGE', WORKERS, 0, 0, 'WITHSCORES')[2]
if release_results() then soonest = now end
if sweep_records() then soonest = now end
return {soonest and soonest - now or -1, killers, was_miscounted and 1 or 0}
