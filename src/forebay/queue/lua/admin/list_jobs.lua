-- list_jobs: reads the jobs in `call.ids`, or else up to `call.count` at `call.stage` from place `call.start` on.
-- Those have to have the `tenant`, the `lane` and the `batch` that the call names.
-- Returns the place to go on from or nil, and each job's id, stage, ms until it is due, state and fields.
-- uses: reading

local MOST_LOOKED_AT = 2000

local found, goes_on = {}, false

local function fits(tenant, lane, batch)
  return tenant == (call.tenant or tenant) and lane == (call.lane or lane) and batch == (call.batch or batch)
end

local function add_job(id, stage)
  local job = job_of(id)
  if not (job and fits(job.tenant, job.lane, job.batch or '')) then return end
  local due = stage == 'delayed' and redis.call('ZSCORE', DELAYED, id)
  -- Its state names the error of its last attempt, near its start.
  local state = (job.attempts or due) and redis.call('GETRANGE', result_key(id), 0, 199) or ''
  found[#found + 1] = {id, stage, due and due - now_ms() or 0, state,
    {job.queue, job.lane, job.tenant, job.need, job.batch or false, job.attempts or 0, job.deaths or 0,
      now_ms() - job.since}}
end

local function add_some(ids, start)
  for i = 1, math.min(#ids, MOST_LOOKED_AT) do
    add_job(ids[i], call.stage)
    goes_on = i < #ids and start + i
    if #found == call.count then return end
  end
end

if call.ids then
  for _, id in ipairs(call.ids) do add_job(id, stage_of(id) or 'unknown') end
elseif call.stage == 'delayed' then
  add_some(redis.call('ZRANGE', DELAYED, call.start, call.start + MOST_LOOKED_AT), call.start)
elseif call.stage == 'running' then
  local ids, rest = {}, {}
  for _, worker in ipairs(redis.call('ZRANGE', WORKERS, 0, -1)) do
    for _, id in ipairs(redis.call('HKEYS', leases_key(worker))) do ids[#ids + 1] = id end
  end
  table.sort(ids)
  for i = call.start + 1, #ids do rest[#rest + 1] = ids[i] end
  add_some(rest, call.start)
else
  local lines, rank, seen = {}, {}, {}
  for i, lane in ipairs(LANES) do rank[lane] = i end
  local function add_line(place)
    if place.queue ~= '' and fits(place.tenant, place.lane, place.batch) and not seen[place.line] then
      seen[place.line], lines[#lines + 1] = true, {rank[place.lane] .. (place.batch == '' and 0 or 1), place.line}
    end
  end
  each_line(add_line, nil, call.tenant or nil)
  each_held_line(add_line)
  table.sort(lines, function(a, b) return a[1] < b[1] or (a[1] == b[1] and a[2] < b[2]) end)
  local skipped = call.start
  for _, line in ipairs(lines) do
    local length, room = redis.call('ZCARD', line[2]), call.count - #found
    if skipped < length and room > 0 then
      for _, id in ipairs(redis.call('ZRANGE', line[2], skipped, skipped + room - 1)) do add_job(id, 'waiting') end
    end
    if length - skipped > room then
      goes_on = call.start + call.count
      break
    end
    skipped = math.max(skipped - length, 0)
  end
end
return {goes_on, found}
