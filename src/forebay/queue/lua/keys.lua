-- Every key of the queue. `v1` is the format version.
--
-- Queue, tenant, model, task and server names arrive percent-encoded, so none of them can hold a ':'.
-- A job id is always the last part of a key, and so needs no encoding.
-- A "need" says what a job waits for: 'chat:MODEL' (or another route), 'task:NAME' for a user's task,
-- or 'permit:CAP:SERVER,SERVER' for a running job that asks for a permit. Asks wait in the queue named ''.

local PREFIX = 'forebay:v1:'
local LANES = {'critical', 'default', 'batch', 'sheddable'}

local SEQUENCE = PREFIX .. 'sequence' -- counter: orders arrivals and turns
local BACKLOG = PREFIX .. 'backlog'   -- hash: queue -> jobs accepted and not finished
local DELAYED = PREFIX .. 'delayed'   -- zset: job id -> when it is due, ms
local STOCK = PREFIX .. 'stock'       -- hash: server -> permits out
local WORKERS = PREFIX .. 'workers'   -- zset: worker -> when its leases and permits lapse, ms
local STEPS = PREFIX .. 'steps'       -- hash: worker -> number of its last call
local HUNGRY = PREFIX .. 'hungry'     -- flag: a worker has free slots and found no job
local STARVED = PREFIX .. 'starved'   -- flag: something waits only because the stock is full
local MODELS = PREFIX .. 'models'     -- set: every model that a server has ever offered
local REFUSED = PREFIX .. 'refused'   -- list: inbox entries that were no jobs, newest first
local BATCHES = PREFIX .. 'batches'   -- zset: batch -> when its count of unread rows lapses, ms
local UNREAD = PREFIX .. 'unread'     -- hash: batch -> rows not yet enqueued
local WAKE = PREFIX .. 'wake'         -- channel: '*' calls every worker; otherwise '+' or '-' and a worker

-- hash: message, queue, lane, need, tenant, sequence, since (when it was first due, ms), and attempts once one is spent
local function job_key(id) return PREFIX .. 'job:' .. id end
-- string: digest of the arguments of the job that was submitted under a `key`
local function digest_key(id) return PREFIX .. 'digest:' .. id end
-- zset: need -> its last turn; holds the needs that have waiting jobs
local function needs_key(queue, lane) return PREFIX .. 'needs:' .. queue .. ':' .. lane end
local function group_of(queue, lane, need) return queue .. ':' .. lane .. ':' .. need end
-- zset: tenant -> virtual time; holds the tenants that have waiting jobs
local function tenants_key(group) return PREFIX .. 'tenants:' .. group end
-- zset: job id or ask -> sequence; one tenant's waiting jobs, first in first out
local function line_key(group, tenant) return PREFIX .. 'line:' .. group .. ':' .. tenant end
-- hash: job id -> token
local function leases_key(worker) return PREFIX .. 'worker:' .. worker .. ':leases' end
-- hash: permit -> server
local function permits_key(worker) return PREFIX .. 'worker:' .. worker .. ':permits' end
-- hash: permit -> JSON [lane, need, tenant]; those asked for and not yet granted
local function asks_key(worker) return PREFIX .. 'worker:' .. worker .. ':asks' end
-- list: permit, server, ...; those granted and not yet collected
local function grants_key(worker) return PREFIX .. 'worker:' .. worker .. ':grants' end
-- string and channel: Celery's own, so that a plain AsyncResult works
local function result_key(id) return 'celery-task-meta-' .. id end

-- Celery's own lists go by the queue's real name, with a suffix for each priority step but the first.
local function celery_list(queue, step)
  local name = string.gsub(queue, '%%(%x%x)', function(hex) return string.char(tonumber(hex, 16)) end)
  return step == 0 and name or name .. '\6\22' .. step
end
-- lists: messages from plain producers
local function inbox_keys(queue)
  return {celery_list(queue, 0), celery_list(queue, 3), celery_list(queue, 6), celery_list(queue, 9)}
end
-- list: one empty entry for each waiting job, since Flower can only take a list's length.
-- No producer uses this step.
local function tally_key(queue) return celery_list(queue, 10) end
