-- locate: reads where one job is. Returns its stage, and its outcome if one is stored.
-- uses: reading

local outcome = outcome_of(call.id)
local stage = outcome and 'ended' or stage_of(call.id)
  or redis.call('EXISTS', v1_job_key(call.id)) == 1 and 'waiting'
  or redis.call('EXISTS', ended_key(call.id), digest_key(call.id), result_key(call.id), trace_key(call.id)) > 0
  and 'ended' or 'unknown'
return {stage, outcome or ''}
