-- A batch's record, and the counting of its rows.
--
-- `facts` is JSON whose fields read as the record's own: name, tenant, source and keep_ms, and
-- for a command its run, output, host and path. The record also has, with times in ms:
--   lane, is_moved, moved_by   its lane, and whether that was changed, in which case it holds for all its jobs
--   deadline, expires   and whether its rows expire then
--   was_in_time   the gateway had ended it by its deadline, and its command has only opened it again to collect it
--   feeder      'command' or 'gateway', which counts the rows from its journal. The jobs of a delay_many count themselves
--   total, completed, failed   rows
--   jobs, queued, delayed      its jobs that have no outcome, and those of them that are in a line or delayed
--   unsent, unsent_in   what it counts for in UNSENT, and under which field
--   withdrawn   how often its held rows were taken out to make room, so that its feeder has to send them again
--   label       'QUEUE:NEED' of its first job, which stands for the rows that are not in Redis yet
--   paused      by whom, 'operator' or 'tenant'
--   is_over_budget, is_unfed   its tenant's budget is spent; its command has gone
--   stop, spares_running   the state in which it ends early, and whether its running jobs may finish
--   earlier_stop   its stop before some of its jobs were run again
--   is_held     any of those four, or its tenant's pause, keeps its lines from their turns
--   flag:lane, flag:deadline   what its command was last given
--   is_sending  a delay_many has more to come
--   turns, ended, cost, busy   its jobs that have started and ended, what they were charged, and their ms at servers
--   saved       the rows that took no request of their own
--   jobs_a_row  how many jobs like those that have ended each remaining row comes to, by its feeder's plan
--   passed, passed_at   the latest of its rows to wait for a warm server while others went, and since when
--   due         its place among the batches that go ahead for their deadlines, least first
--   mends, mended_by   the batch whose failed rows it runs with another prompt, and those that do so for it, with commas
--   forecast    JSON that only Python reads
--   created_at, ended_at

local ROWS_SHOWN = 3
local batches_read, batches = {}, {}

-- Returns the rows that are not done and not in Redis. One that has ended counts until its feeder has recorded it.
local function unsent_rows(batch)
  return (batch.stop or batch.ended_at or not batch.feeder) and 0
    or math.max(batch.total - batch.completed - batch.failed - batch.jobs, 0)
end

-- Brings UNSENT in line with the batches that the script has read, so that no report has to read them all.
local function count_unsent()
  for _, batch in ipairs(batches_read) do
    local rows, field = unsent_rows(batch), nil
    if rows > 0 then
      local queue, need = string.match(batch.label or 'forebay:rows:', '^([^:]*):(.*)$')
      field = table.concat({batch.is_held or 0, group_of(queue, batch.lane, need), batch.tenant}, ':')
      count(UNSENT, field, rows)
    end
    if batch.unsent then count(UNSENT, batch.unsent_in, -batch.unsent) end
    batch.unsent, batch.unsent_in = field and rows, field
  end
  batches_read = {}
end

local function batch_of(id)
  if not id or id == '' then return nil end
  if batches[id] then return batches[id] end
  local batch = record(batch_name(id))
  if not batch.facts then return nil end
  local facts = cjson.decode(batch.facts)
  facts.id = id
  batches[id], batches_read[#batches_read + 1] = setmetatable(batch, {__index = facts}), batch
  finally(count_unsent)
  return batch
end

local function forget_stop(batch)
  batch.is_held = nil
  for _, key in ipairs({HELD_BATCHES, STOPPING_BATCHES}) do redis.call('SREM', key, batch.id) end
end

local function close_batch(batch)
  batch.ended_at, batch.is_unfed, batch.is_sending = now_ms(), nil, nil
  batch.stop, batch.earlier_stop = batch.stop or batch.earlier_stop, nil
  batch.paused, batch.is_over_budget, batch.due, batch.forecast = nil, nil, nil, nil
  for _, key in ipairs({OPEN_BATCHES, FED_BATCHES, EXPIRING_BATCHES}) do redis.call('ZREM', key, batch.id) end
  -- Jobs of format 1 can join a batch just as it ends.
  if batch.jobs == 0 then forget_stop(batch) end
  redis.call('ZADD', ENDED_BATCHES, now_ms() + (batch.keep_ms or 1000 * (result_ttl() > 0 and result_ttl() or 604800)),
    batch.id)
end

-- Ends a batch that has no job left and will get none. The gateway ends its own, once it has written their results.
local function close_if_done(batch)
  if batch.jobs > 0 then return end
  if batch.ended_at then return forget_stop(batch) end
  if batch.feeder == 'gateway' then return end
  if batch.stop or not (batch.feeder or batch.is_sending) then close_batch(batch) end
end

-- Counts a job of a batch that has left the queue for good. `cause` is nil if it succeeded.
local function end_row(batch, id, cause)
  add(batch, 'ended', 1)
  if not batch.feeder then
    add(batch, cause and 'failed' or 'completed', 1)
    if cause then
      count(report_key(batch.id), 'failed:' .. cause, 1)
      local number = counted(report_key(batch.id), 'failed:' .. cause)
      if number <= ROWS_SHOWN then redis.call('HSET', report_key(batch.id), 'row:' .. cause .. ':' .. number, id) end
    end
  end
  close_if_done(batch)
end

local function note_savings(batch, requests, jobs_a_row)
  if requests > 0 then add(batch, 'saved', requests) end
  count(TOTALS, 'saved', requests)
  batch.jobs_a_row = jobs_a_row ~= 1 and jobs_a_row or nil
end
