-- revoke: any stage -> revoked. Returns the stage that each job was in, or 'ended' or 'unknown'.
--
-- An unknown job gets the outcome too: it may be in an inbox or a later step of a chain, and so never runs.
-- uses: reading end_unrun accounts usage stock workers

allow_oom()

local function revoke(id)
  local stage, worker = stage_of(id)
  if outcome_of(id) or (stage and has_ended_unrun(job_of(id).need)) then return 'ended' end
  if not stage and (redis.call('STRLEN', ended_key(id)) > 0 or has_expired(id)) then return 'ended' end
  if stage == 'running' then
    stop_running(worker, id)
  elseif not stop_waiting(id) then
    store_end_reason(id, 'revoked', call.reason)
    return 'unknown'
  end
  end_unrun(id, 'revoked', call.reason)
  return stage
end

local stages = {}
for i, id in ipairs(call.ids) do stages[i] = revoke(id) end
wake_workers()
return stages
