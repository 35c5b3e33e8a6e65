-- locate: reads where one job is.
-- uses: reading

return outcome_of(call.id) and 'ended' or stage_of(call.id)
  or redis.call('EXISTS', ended_key(call.id), digest_key(call.id), result_key(call.id)) > 0 and 'ended' or 'unknown'
