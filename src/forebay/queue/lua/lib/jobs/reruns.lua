-- Finding what an earlier run of a parent has sent. Celery gives the jobs of a group or chain new ids in each run,
-- so the parent's record keeps the first ones, and the new ids become aliases that get the same outcomes.

local function add_alias(id, alias)
  if outcome_of(id) then return store_result(alias, redis.call('GET', result_key(id))) end
  local aliases = cjson.decode(redis.call('HGET', ALIASES, id) or '[]')
  aliases[#aliases + 1] = not set_of(aliases)[alias] and alias or nil
  redis.call('HSET', ALIASES, id, cjson.encode(aliases))
  -- A step that stores no result would leave its entry for good.
  redis.call('EXPIRE', ALIASES, 30 * 86400)
end

-- Returns whether an earlier run of the parent sent this job, by the name that `job.origin` has in every run.
local function was_sent_before(job)
  local origin = job.origin
  if not (origin and job_of(origin.parent)) then return false end
  local key = children_key(origin.parent)
  local first = cjson.decode(redis.call('HGET', key, origin.name) or '[]')
  local is_known = first[1]
    and (job_of(first[1]) or redis.call('EXISTS', result_key(first[1]), ended_key(first[1])) > 0)
  if not is_known or #first ~= #origin.ids then
    redis.call('HSET', key, origin.name, cjson.encode(origin.ids))
    job_of(origin.parent).has_children = true
    save_job(origin.parent)
    return false
  end
  for i, id in ipairs(first) do
    if id ~= origin.ids[i] then add_alias(id, origin.ids[i]) end
  end
  return true
end
