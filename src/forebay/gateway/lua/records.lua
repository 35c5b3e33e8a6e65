-- The gateway's files, batches and responses. Their content is in its store, and what is known of them is here.
--
-- An item is a hash with tenant, kind, facts (JSON that only Python reads), created_at and, once it is known,
-- lapses_at.
-- Times are in seconds. A file has bytes, is_hidden (while it is written, and once deleted) and readers (the batches
-- that have not ended). A batch has input, input_bytes, input_facts, status, expires_at, the time of each status, its
-- counts and usage, is_retried (until its owner has reopened the failed rows), and while it runs, owner (the fence) and
-- commits (the latest). That is what its feeder and OpenAI's API need beside the batch's own record, which has the same id.
-- Its sender says how far its rows are trusted. One that was begun under format 1 has no sender, and has
-- is_windows_1252 in place of input_facts. One that a command has handed over has the kind 'handed', is in no list, and
-- has the name of its upload in place of an input file. One that came by Anthropic's API has is_messages.
--
-- A response has bytes, and parts that are each written once: 'input' and 'response', and in the background also
-- 'queued' and 'events'. For each it has part:NAME and size:NAME, its bytes with and without zlib, and once it is in
-- the store, object:NAME. While it is a job
-- it has no lapses_at, and has due_ms (by when the job is in the queue), and run and runs: the latest run whose
-- stream was read, and how many have been.

local GATEWAY = V1 .. 'gateway:'
local LAPSING = GATEWAY .. 'lapsing' -- zset: item -> when its content is to be removed
local STORED = GATEWAY .. 'stored'   -- hash: tenant -> the size of its files
local OWNED = GATEWAY .. 'owned'     -- zset: batch that has not ended -> when its owner's hold lapses, ms
local HELD_PARTS = GATEWAY .. 'held' -- hash: 'bytes' -> the size of all parts that are not in the store yet

local function item_key(id) return GATEWAY .. 'item:' .. id end
-- zset, in the order of ids, which is that of time. `kind` is 'file', a purpose, 'batch_job' or 'message_batch'.
-- The tenant '*' has every tenant's batches. The kind 'response' has those that have ended, by the time of that
local function list_key(tenant, kind) return GATEWAY .. 'list:' .. kind .. ':' .. tenant end
-- hash: a file that is being uploaded -> JSON [the bytes that it has reserved, until when]
local function uploads_key(tenant) return GATEWAY .. 'uploads:' .. tenant end
-- bitmap: the rows that are in the journal
local function done_key(id) return GATEWAY .. 'done:' .. id end
-- list: the names of the journal's segments
local function journal_key(id) return GATEWAY .. 'segments:' .. id end
-- hash: the parts of a response that are not in the store yet
local function held_parts_key(id) return GATEWAY .. 'held:' .. id end
-- string: the batch that a request has made
local function made_key(digest) return GATEWAY .. 'made:' .. digest end

local function now_s() return math.floor(now_ms() / 1000) end

local function new_id(prefix)
  return string.format('%s%011x%05x%s', prefix, now_ms(), next_sequence() % 2 ^ 20, call.salt)
end

local function set_lapse(id, at)
  redis.call('HSET', item_key(id), 'lapses_at', at)
  redis.call('ZADD', LAPSING, at, id)
end

-- Returns whether the item is the tenant's, and has been neither deleted nor hidden.
local function is_shown(id, tenant)
  local item = redis.call('HMGET', item_key(id), 'tenant', 'is_hidden', 'lapses_at')
  return item[1] and (item[1] == tenant or tenant == '*') and not item[2] and (tonumber(item[3]) or math.huge) > now_s()
end

local function shown(id) return {id, redis.call('HGETALL', item_key(id))} end

local function publish_file(id, bytes, facts, keep_seconds)
  local tenant, kind = unpack(redis.call('HMGET', item_key(id), 'tenant', 'kind'))
  redis.call('HDEL', item_key(id), 'is_hidden')
  redis.call('HSET', item_key(id), 'bytes', bytes, 'facts', facts, 'created_at', now_s())
  set_lapse(id, now_s() + keep_seconds)
  count(STORED, tenant, bytes)
  for _, list in ipairs({'file', kind}) do redis.call('ZADD', list_key(tenant, list), 0, id) end
end

local function unlist(id)
  local tenant, kind = unpack(redis.call('HMGET', item_key(id), 'tenant', 'kind'))
  for _, key in ipairs({list_key(tenant, 'file'), list_key(tenant, 'message_batch'), list_key(tenant, kind),
    list_key('*', kind)}) do
    redis.call('ZREM', key, id)
  end
end

-- Returns whether a response's job has yet to end. One that is about to be put in the queue counts too.
local function is_queued(id)
  if redis.call('EXISTS', job_key(id)) == 1 then return true end
  return not outcome_of(id) and (tonumber(redis.call('HGET', item_key(id), 'due_ms')) or 0) > now_ms()
end

local function release_part(id, name)
  count(HELD_PARTS, 'bytes', -redis.call('HSTRLEN', held_parts_key(id), name))
  redis.call('HDEL', held_parts_key(id), name)
end

local function is_owner() return redis.call('HGET', item_key(call.id), 'owner') == call.owner end

local function set_status(id, status)
  redis.call('HSET', item_key(id), 'status', status)
  redis.call('HSETNX', item_key(id), status .. '_at', now_s())
end

local function add_reader(file, by)
  if file and redis.call('HINCRBY', item_key(file), 'readers', by) == 0 then
    redis.call('ZADD', LAPSING, redis.call('HGET', item_key(file), 'lapses_at'), file)
  end
end

-- Leaves a batch to the gateways, the first of which to look takes it.
local function offer(batch)
  batch.feeder, batch.is_unfed = 'gateway', nil
  redis.call('ZADD', FED_BATCHES, 'inf', batch.id)
  redis.call('ZADD', OWNED, 'NX', 0, batch.id)
  review_hold(batch)
end
