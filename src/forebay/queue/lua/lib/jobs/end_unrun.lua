-- Ending a job without running it.

-- By end reason: the outcome, the exception's module and name, and the word among a job's `followers` that calls for
-- telling them.
local END_REASONS = {
  revoked = {'REVOKED', 'celery.exceptions', 'TaskRevokedError', 'revoked'},
  expired = {'REVOKED', 'celery.exceptions', 'TaskRevokedError', 'revoked'},
  killed = {'FAILURE', 'forebay.errors', 'KilledWorker', 'killed'},
  evicted = {'FAILURE', 'forebay.errors', 'Evicted', 'killed'},
  unadmitted = {'FAILURE', 'forebay.errors', 'QueueFull', 'killed'},
}

local now_in_iso = memoize(function()
  local ms = now_ms() % 86400000
  return today() .. string.format('T%02d:%02d:%06.3f+00:00', math.floor(ms / 3600000), math.floor(ms / 60000) % 60,
    ms % 60000 / 1000)
end)

local function store_end_reason(id, end_reason, reason)
  local status, module, exception = unpack(END_REASONS[end_reason])
  store_result(id, string.format('{"status": "%s", "result": ', status)
    .. cjson.encode({exc_type = exception, exc_message = {reason}, exc_module = module})
    .. ', "traceback": null, "children": [], "date_done": "' .. now_in_iso()
    .. '", "task_id": ' .. cjson.encode(id) .. '}')
end

local function has_ended_unrun(need) return string.find(need, '^settled:') or string.find(need, '^suspect:settled:') end

-- Ends a job that is in no line and under no lease, so that its caller has the outcome at once. Only Celery can tell
-- its chain, chord and errbacks, so a job that has those goes to a worker one more time.
local function end_unrun(id, end_reason, reason)
  store_end_reason(id, end_reason, reason)
  count(TOTALS, END_REASONS[end_reason][1] == 'REVOKED' and 'revoked' or 'failure', 1)
  local job = job_of(id) or {}
  local batch = batch_of(job.batch)
  if string.find(job.followers or '', END_REASONS[end_reason][4]) then
    leave_flow(id, job)
    leave_batch(id, job.batch)
    job.need, job.deaths, job.expires, job.size, job.batch = 'settled:' .. end_reason, nil, nil, nil, nil
    save_job(id)
    put_back(id, 0)
  else
    remove_job(id)
  end
  if batch then end_row(batch, id, end_reason == 'revoked' and 'cancelled' or end_reason) end
end

local MOST_KINDS_OF_EVENT = 1000

-- Counts a refusal or an eviction. Callers choose a model's name, so only so many kinds are told apart.
local function count_event(event, reason, lane, victims_lane, need)
  local start = table.concat({event, reason, lane, victims_lane, ''}, ':')
  local field = start .. subject_of(need)
  if counted(EVENTS, field) == 0 and redis.call('HLEN', EVENTS) >= MOST_KINDS_OF_EVENT then
    field = start .. 'other:'
  end
  count(EVENTS, field, 1)
end

local MOST_EXPIRED = 1000

-- Ends the jobs that are past their expiry. A running one is left to end, and expires if it comes back to wait.
local function expire_jobs()
  for _, id in ipairs(redis.call('ZRANGE', EXPIRING, '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, MOST_EXPIRED)) do
    redis.call('ZREM', EXPIRING, id)
    if stop_waiting(id) then
      local job = job_of(id) or {lane = '', need = ':'}
      count_event('evicted', 'expired', '', job.lane, job.need)
      end_unrun(id, 'expired', 'expired')
    end
  end
end
