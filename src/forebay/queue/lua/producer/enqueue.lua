-- enqueue: new -> waiting or delayed. Returns 'accepted', 'duplicate', 'conflict' or a refusal for each job.
--
-- What a running job sends is refused neither for capacity nor by a full Redis: that job has to be able to end.
-- `call.whole` says that the jobs are a group, or its first part: there is room for all of it, or one refusal comes
-- back. `call.sender` says that they are part of a delay_many, whose batch is made with the first of them.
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
  return has_run(job) or job_of(job.id) or outcome_of(job.id)
end

if call.whole and not call.is_exempt and not (call.is_resent and is_known(call.jobs[1])) then
  for _, arrival in ipairs(call.whole) do arrival.lane = lane_of(arrival) end
  local refusal = refusal_of_arrivals(call.whole)
  if refusal then return {refusal} end
end

local check = not (call.is_exempt or call.whole) and function(job, lane)
  return (memory() or has_limits(job.tenant)) and refusal_of_arrivals({arrival_of(job, lane)}) or nil
end

local SENDING_MS = 60000

local sender = call.sender
local sent = sender and batch_of(sender.batch)
if sender and not sent and call.jobs[1] then
  sender.facts.tenant, sender.lane = call.jobs[1].tenant, lane_of(call.jobs[1])
  sent = make_batch(sender.batch, sender)
end

local function admit_row(job)
  local batch = batch_for(job)
  -- Its feeder is about to hear of the stop.
  if batch and batch.feeder and batch.stop then return 'duplicate' end
  local verdict = admit(job, check)
  if verdict == 'duplicate' and batch and batch.feeder then adopt_row(batch, job.id) end
  return verdict
end

-- The new owner of a batch has taken these rows over, and may have recorded and forgotten them.
local verdicts, new_rows, is_replaced = {}, {}, call.owner and not is_owner()
local tenants = {}
for i, job in ipairs(check and call.jobs or {}) do
  if i == 1 or job.tenant ~= call.jobs[i - 1].tenant then tenants[#tenants + 1] = job.tenant end
end
read_terms(tenants)
expect_jobs(call.jobs)
for i, job in ipairs(call.jobs) do
  verdicts[i] = (is_replaced or has_run(job) or was_sent_before(job)) and 'duplicate' or admit_row(job)
  if sent and verdicts[i] == 'accepted' and batch_for(job) then new_rows[#new_rows + 1] = job.id end
  if call.stops_at_refusal and verdicts[i] ~= 'accepted' and verdicts[i] ~= 'duplicate' then break end
end
line_up()

if sent then
  local stop = not sender.is_first and sent.stop
  if new_rows[1] then reopen_batch(sent) end
  if sender.deadline_ms and not sent.ended_at then set_deadline(sent, now_ms() + sender.deadline_ms) end
  call_for_all('RPUSH', rows_key(sent.id), new_rows)
  sent.total, sent.is_sending = sent.total + #new_rows, not (sender.is_last or sent.ended_at) and 1 or nil
  if sent.is_sending then redis.call('ZADD', FED_BATCHES, now_ms() + SENDING_MS, sent.id) end
  if not sent.is_sending then redis.call('ZREM', FED_BATCHES, sent.id) end
  -- A cancel holds for the part of the delay_many that was still to come.
  if stop then stop_batch(sent, stop) end
  close_if_done(sent)
end
wake_workers()
return verdicts
