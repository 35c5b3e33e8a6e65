-- Ending a job without running it.

-- `call.outcome_head` is an outcome's JSON up to the value of its last field, the job's id.
local function store_given_outcome(id)
  store_result(id, ARGV[call.outcome_head] .. cjson.encode(id) .. '}')
end

local function is_settled(need) return string.find(need, '^settled:') or string.find(need, '^suspect:settled:') end

-- For a job that is in no line and under no lease. Its caller has the outcome at once. Only Celery can
-- tell its chain, chord and errbacks, so a job that has those goes to a worker one more time.
local function settle(id, fate)
  store_given_outcome(id)
  add_to_total(fate == 'revoked' and 'revoked' or 'failure')
  if not string.find(redis.call('HGET', job_key(id), 'followers') or '', fate) then return remove_job(id) end
  redis.call('HSET', job_key(id), 'need', 'settled:' .. fate, 'deaths', 0)
  put_back(id, 0)
end
