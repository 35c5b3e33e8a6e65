-- Waiting jobs: joining and leaving a line, the delayed jobs, and the tallies that Flower reads.

local tally_changes = {}

-- Counts members of a line. `is_held` says that its batch is held.
local function count_waiting(place, by, is_held)
  count(DEPTHS, place.depth, by)
  count(WAITING, place.own, by)
  if is_held then count(HELD, place.own, by) end
end

local function update_tallies()
  for queue, change in pairs(tally_changes) do
    if change < 0 then redis.call('LTRIM', tally_key(queue), -change, -1) end
    local entries = {}
    for i = 1, change do entries[i] = '' end
    call_for_all('RPUSH', tally_key(queue), entries)
  end
  tally_changes = {}
end

local function count_in_tally(queue, by)
  add(tally_changes, queue, by)
  finally(update_tallies)
end

-- Returns a job's place and its record, or nil if there is no such job.
local function place_of(id)
  local job = job_of(id)
  if not job then return nil end
  local batch = batch_of(job.batch)
  return place_at(job.queue, batch and batch.is_moved and batch.lane or job.lane, job.need, job.tenant, job.batch), job
end

-- Counts members that have joined a line or left it, and returns their batch if they are its jobs.
local function count_in_line(place, by)
  local batch = place.queue ~= '' and batch_of(place.batch)
  count_waiting(place, by, batch and batch.is_held)
  if place.queue ~= '' then count_in_tally(place.queue, by) end
  if batch then batch.queued = batch.queued + by end
  return batch
end

-- Adds members to a line, as a list of their sequences and names. Returns whether it was empty.
local function add_to_line(place, members)
  local added, batch = call_for_all('ZADD', place.line, members), batch_of(place.batch)
  count_in_line(place, added)
  if redis.call('ZCARD', place.line) > added then return false end
  if batch then redis.call('SADD', its_lines_key(place.batch), place.group) end
  if not (batch and batch.is_held and place.queue ~= '') then open_line(place, math.abs(members[1])) end
  return true
end

local arrivals, places_arrived_at = {}, {}

-- Puts the new jobs in their lines. A script calls this before it looks at a line.
local function line_up()
  local places, members = places_arrived_at, arrivals
  arrivals, places_arrived_at = {}, {}
  -- A worker that had no use for a line's first job has none for those behind it.
  for _, place in ipairs(places) do has_new_job = add_to_line(place, members[place]) or has_new_job end
end

local function arrive(id, place, sequence)
  if not arrivals[place] then
    arrivals[place], places_arrived_at[#places_arrived_at + 1] = {}, place
    finally(line_up)
  end
  append(arrivals[place], string.format('%d', sequence), id)
end

-- Counts a member that has been taken out of its line.
local function note_left(member, place)
  local batch = count_in_line(place, -1)
  if batch then set_member(started_key(place.batch), member, true) end
end

local function note_empty(place)
  if place.batch ~= '' then redis.call('SREM', its_lines_key(place.batch), place.group) end
end

-- Takes a member out of its line, and returns whether it was there.
local function leave_line(member, place)
  line_up()
  if redis.call('ZREM', place.line, member) == 0 then return false end
  note_left(member, place)
  if redis.call('EXISTS', place.line) == 0 then
    note_empty(place)
    close_line(place)
  end
  return true
end

-- Has a job wait. A new one that is not delayed joins its line with the others of its call.
local function make_waiting(id, job, place, delay_ms, is_new)
  local batch = batch_of(place.batch)
  if is_new and delay_ms <= 0 then
    arrive(id, place, job.sequence)
  elseif delay_ms <= 0 then
    add_to_line(place, {job.sequence, id})
    if batch then set_member(started_key(batch.id), id, false) end
    has_new_job = true
  else
    if redis.call('ZADD', DELAYED, now_ms() + delay_ms, id) == 1 and batch then
      batch.delayed = batch.delayed + 1
      set_member(started_key(batch.id), id, true)
    end
    has_new_job = true
  end
  if place.lane == 'sheddable' and job.lane == 'sheddable' and not is_follow_up(job.need) then
    make_evictable(id, job)
  end
  must_wake = must_wake or place.lane == 'critical'
end

-- Returns a job to the queue. It keeps its sequence, and so goes to the front of its line.
local function put_back(id, delay_ms)
  local place, job = place_of(id)
  if not place then return end
  if job.expires then redis.call('ZADD', EXPIRING, job.expires, id) end
  make_waiting(id, job, place, delay_ms)
end

-- Returns a job to the queue that was leased and has not ended.
local function put_back_after_run(id, delay_ms)
  if not job_of(id) then return end
  job_of(id).has_run = true
  save_job(id)
  put_back(id, delay_ms)
end

-- Takes a job out of its line, or of the delayed ones. Says whether it was in either.
local function stop_waiting(id)
  local place, was_delayed = place_of(id), redis.call('ZREM', DELAYED, id) == 1
  local batch = was_delayed and place and batch_of(place.batch)
  if batch then batch.delayed = batch.delayed - 1 end
  return was_delayed or (place ~= nil and leave_line(id, place))
end
