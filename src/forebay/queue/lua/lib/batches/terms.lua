-- Making a batch, and changing its terms. No change takes longer for a batch that has more jobs.

-- Returns the subqueues in which the batch has a line. Its running jobs' asks, which no hold stops, count if `with_asks`.
local function groups_of(batch, with_asks)
  local groups = {}
  for _, group in ipairs(redis.call('SMEMBERS', its_lines_key(batch.id))) do
    groups[#groups + 1] = (with_asks or parts_of(group) ~= '') and group or nil
  end
  return groups
end

-- Takes the batch's lines out of their turns or puts them back, as its state now asks.
local function review_hold(batch)
  local has_cause = batch.stop or batch.paused or batch.is_over_budget or batch.is_unfed
    or terms_of(batch.tenant).is_paused
  local is_held = has_cause and (not batch.ended_at or batch.jobs > 0) and 1 or nil
  if is_held == batch.is_held then return end
  -- The last forecast says whether a held batch is late, and is out of date once it goes on.
  batch.is_held, batch.forecast = is_held, is_held and batch.forecast
  redis.call(is_held and 'SADD' or 'SREM', HELD_BATCHES, batch.id)
  for _, group in ipairs(groups_of(batch)) do
    local place = place_in_group(group, batch.tenant, batch.id)
    count(HELD, place.own, (is_held and 1 or -1) * redis.call('ZCARD', place.line))
    if is_held then close_line(place) else open_line(place) end
  end
  must_wake = true
end

local function set_due(batch, due)
  if batch.due == due then return end
  batch.due = due
  for _, group in ipairs(groups_of(batch, true)) do
    local place = place_in_group(group, batch.tenant, batch.id)
    local subqueue = subqueue_of(place)
    local lines = lines_key(subqueue, batch.tenant)
    redis.call('ZADD', lines, 'XX', entry_among(lines, batch), name_in(subqueue, place))
  end
end

local function set_deadline(batch, deadline)
  batch.deadline, batch.was_in_time = deadline, nil
  set_due(batch, nil)
  if batch.expires and not batch.ended_at then redis.call('ZADD', EXPIRING_BATCHES, deadline, batch.id) end
end

local function set_lane(batch, lane)
  batch.lane, batch.is_moved = lane, 1
  for _, group in ipairs(groups_of(batch)) do
    local old = place_in_group(group, batch.tenant, batch.id)
    if old.lane ~= lane then
      local new, length = place_at(old.queue, lane, old.need, batch.tenant, batch.id), redis.call('ZCARD', old.line)
      count_waiting(old, -length, batch.is_held)
      count_waiting(new, length, batch.is_held)
      -- A delay_many can have jobs in several lanes.
      if redis.call('RENAMENX', old.line, new.line) == 0 then
        redis.call('ZUNIONSTORE', new.line, 2, new.line, old.line)
        redis.call('UNLINK', old.line)
      elseif not batch.is_held then
        open_line(new)
      end
      redis.call('SREM', its_lines_key(batch.id), group)
      redis.call('SADD', its_lines_key(batch.id), new.group)
      close_line(old)
    end
  end
  must_wake = true
end

-- Holds a batch for good. stop_jobs.lua then takes its jobs out, some at a time.
local function stop_batch(batch, stop, spares_running)
  if batch.ended_at or (batch.stop and (stop ~= 'cancelled' or spares_running)) then return end
  batch.stop, batch.spares_running = stop, spares_running and 1 or nil
  redis.call('SADD', STOPPING_BATCHES, batch.id)
  redis.call('ZREM', EXPIRING_BATCHES, batch.id)
  review_hold(batch)
  close_if_done(batch)
end

local function reopen_batch(batch)
  if not batch.ended_at then return end
  batch.ended_at, batch.stop, batch.spares_running = nil, nil, nil
  redis.call('ZREM', ENDED_BATCHES, batch.id)
  redis.call('ZADD', OPEN_BATCHES, batch.created_at, batch.id)
  review_hold(batch)
end

-- Makes a batch with no rows. `terms` has its facts and its lane, and may have its feeder and created_at.
local function make_batch(id, terms)
  local fields = record(batch_name(id))
  fields.facts, fields.lane, fields.feeder = cjson.encode(terms.facts), terms.lane, terms.feeder
  fields.created_at = terms.created_at or now_ms()
  for _, name in ipairs({'total', 'completed', 'failed', 'jobs', 'queued', 'delayed'}) do fields[name] = 0 end
  local batch = batch_of(id)
  for _, key in ipairs({BATCHES, OPEN_BATCHES, batches_key(batch.tenant)}) do
    redis.call('ZADD', key, batch.created_at, id)
  end
  review_hold(batch)
  return batch
end

-- Stores a feeder's count of failures, which has for each cause a number and a few rows. With `is_whole` it replaces
-- the earlier ones, and otherwise adds to them.
local function store_failures(batch, failures, is_whole)
  local key = report_key(batch.id)
  for _, field in ipairs(is_whole and redis.call('HKEYS', key) or {}) do
    if not string.find(field, '^use:') then redis.call('HDEL', key, field) end
  end
  for cause, found in pairs(failures) do
    local before = redis.call('HINCRBY', key, 'failed:' .. cause, found.count) - found.count
    for number = before + 1, math.min(before + #found.rows, ROWS_SHOWN) do
      redis.call('HSET', key, 'row:' .. cause .. ':' .. number, found.rows[number - before])
    end
  end
end

local function open_batches_of(tenant)
  local batches = {}
  for _, id in ipairs(redis.call('ZINTER', 2, OPEN_BATCHES, batches_key(tenant))) do
    batches[#batches + 1] = batch_of(id)
  end
  return batches
end

-- Makes a job that was sent with no batch, as by format 1, a row of a batch that has a feeder.
local function adopt_row(batch, id)
  local place, job = place_of(id)
  if not place then
    return redis.call('EXISTS', v1_job_key(id)) == 1 and redis.call('HSET', v1_job_key(id), 'batch', batch.id)
  end
  if place.batch ~= '' or place.tenant ~= batch.tenant or is_follow_up(place.need) then return end
  local due = redis.call('ZSCORE', DELAYED, id)
  local was_waiting = stop_waiting(id)
  job.batch, job.expires = batch.id, nil
  save_job(id)
  redis.call('ZREM', EXPIRING, id)
  count_in_batch(batch, place.queue, place.need)
  set_member(started_key(batch.id), id, true)
  if was_waiting then put_back(id, due and due - now_ms() or 0) end
end
