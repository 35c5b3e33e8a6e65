-- Taking the jobs of stopped batches out of the queue, in steps that are too short to stall Redis.

local MOST_STOPPED = 500

local function stop_job(batch, id)
  local stage, worker = stage_of(id)
  if stage == 'running' and batch.spares_running then return 0 end
  if stage == 'running' then stop_running(worker, id) elseif not stop_waiting(id) then return 0 end
  if batch.feeder then
    -- With no outcome for it, the row is still to do when its feeder goes on.
    count(TOTALS, 'revoked', 1)
    end_row(remove_job(id), id)
  else
    end_unrun(id, 'revoked', batch.stop)
  end
  return 1
end

-- Stops the batches that have expired, and takes out some jobs. Returns whether there may be more.
local function stop_jobs()
  for _, id in ipairs(redis.call('ZRANGE', EXPIRING_BATCHES, '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, MOST_STOPPED)) do
    redis.call('ZREM', EXPIRING_BATCHES, id)
    if batch_of(id) then stop_batch(batch_of(id), 'expired') end
  end
  local left = MOST_STOPPED
  for _, batch_id in ipairs(redis.call('SMEMBERS', STOPPING_BATCHES)) do
    local batch = (peek_record(batch_name(batch_id)).jobs or 0) > 0 and batch_of(batch_id)
    -- Those that run go first, since they keep a server busy.
    for _, id in ipairs(batch and redis.call('SRANDMEMBER', started_key(batch_id), left) or {}) do
      left = left - stop_job(batch, id)
    end
    for _, group in ipairs(batch and groups_of(batch) or {}) do
      if left == 0 then break end
      for _, id in ipairs(redis.call('ZRANGE', line_key(group, batch.tenant, batch_id), 0, left - 1)) do
        left = left - stop_job(batch, id)
      end
    end
    if left == 0 then return true end
  end
  return false
end
