-- enqueue: new -> waiting or delayed. Returns 'accepted', 'duplicate', 'conflict' or a refusal for each job.
--
-- What a running job sends is refused neither for capacity nor by a full Redis: that job has to be able to end.
-- `call.whole` says that the jobs are a group, or its first part: there is room for all of it, or one refusal comes
-- back.
-- uses: end_unrun memory capacity records reruns

if call.is_exempt or memory() then allow_oom() end

local function refusal_of_arrivals(arrivals)
  for _, arrival in ipairs(arrivals) do
    local refusal = refusal_for_memory(arrival.lane)
    if refusal then
      count_event('refused', 'memory', arrival.lane, '', arrival.need)
      return refusal
    end
  end
  return refusal_for_capacity(arrivals)
end

local function has_run(job)
  return (call.is_resent or job.is_resent) and redis.call('EXISTS', ended_key(job.id)) == 1
end

local function is_known(job)
  return has_run(job) or redis.call('EXISTS', job_key(job.id)) == 1 or outcome_of(job.id)
end

if call.whole and not call.is_exempt and not (call.is_resent and is_known(call.jobs[1])) then
  for _, arrival in ipairs(call.whole) do arrival.lane = lane_of(arrival) end
  local refusal = refusal_of_arrivals(call.whole)
  if refusal then return {refusal} end
end

local check = not (call.is_exempt or call.whole) and function(job, lane)
  return refusal_of_arrivals({arrival_of(job, lane)})
end

-- The new owner of a batch has taken these rows over, and may have recorded and forgotten them.
local verdicts, is_replaced = {}, call.owner and not is_owner()
for i, job in ipairs(call.jobs) do
  verdicts[i] = (is_replaced or has_run(job) or was_sent_before(job)) and 'duplicate' or admit(job, check)
  if call.stops_at_refusal and verdicts[i] ~= 'accepted' and verdicts[i] ~= 'duplicate' then break end
end
wake_workers()
return verdicts
