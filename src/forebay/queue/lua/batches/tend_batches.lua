-- tend_batches: does what no feeder can be relied on for. It holds the batches whose commands have gone, takes out the
-- jobs of those that have stopped, and removes old records.
-- Returns whether there is more to do, and whether `call.planner` is the one to make the forecasts.
-- uses: reading end_unrun accounts usage stock workers stop_jobs

local MOST = 200

allow_oom()
local function due_in(key) return redis.call('ZRANGE', key, '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, MOST) end

for _, id in ipairs(due_in(FED_BATCHES)) do
  local batch = batch_of(id)
  if batch and batch.feeder then
    batch.is_unfed = 1
    redis.call('ZADD', FED_BATCHES, 'inf', id)
    review_hold(batch)
  else
    redis.call('ZREM', FED_BATCHES, id)
    if batch then batch.is_sending = nil end
    if batch then close_if_done(batch) end
  end
end

local has_more = stop_jobs()

local lapsed = due_in(ENDED_BATCHES)
for _, id in ipairs(lapsed) do
  local batch = batch_of(id)
  for _, key in ipairs({ENDED_BATCHES, BATCHES, batch and batches_key(batch.tenant)}) do redis.call('ZREM', key, id) end
  for _, name in ipairs(batch and {batch.run, batch.output} or {}) do
    if redis.call('GET', run_key(name)) == id then redis.call('DEL', run_key(name)) end
  end
  drop_record(batch_name(id))
  redis.call('UNLINK', report_key(id), started_key(id), its_lines_key(id), rows_key(id))
end

local plans = call.planner and redis.call('EXISTS', OPEN_BATCHES) == 1
  and (redis.call('GET', PLANNER) or call.planner) == call.planner
if plans then redis.call('SET', PLANNER, call.planner, 'PX', call.hold_ms) end
wake_workers()
return {(has_more or #lapsed == MOST) and 1 or 0, plans and 1 or 0}
