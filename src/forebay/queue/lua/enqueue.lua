-- enqueue: new -> waiting or delayed. Returns 'accepted', 'duplicate', 'conflict' or a refusal for each job.
--
-- What a running job sends is refused neither for capacity nor by a full Redis: that job has to be able to end.
-- uses: settling capacity items

if call.from_a_job then go_on_when_full() end

-- The new owner of a batch has taken these rows over, and may have recorded and forgotten them.
local verdicts, is_replaced = {}, call.owner and not is_owner()
for i, job in ipairs(call.jobs) do
  local has_run = is_replaced or call.is_resent and redis.call('EXISTS', ended_key(job.id)) == 1
  verdicts[i] = has_run and 'duplicate' or admit(job, not call.from_a_job and refusal_of)
  if call.stops_at_refusal and verdicts[i] ~= 'accepted' and verdicts[i] ~= 'duplicate' then break end
end
wake_workers()
return verdicts
