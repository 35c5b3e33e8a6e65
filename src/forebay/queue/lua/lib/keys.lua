-- Every key of the queue. Those of the gateway's files and batches are in records.lua. `v1` is the format version.
--
-- Queue, tenant, model, task and server names arrive percent-encoded, so none of them can hold a ':'.
-- A job id is always the last part of a key, and so needs no encoding.
-- A "need" says what a job waits for:
--   'chat:MODEL'                a server, and likewise for the other routes
--   'task:NAME[:DEPTH]'         a slot for a user's task, which DEPTH ancestors may be waiting for
--   'own:NAME'                  a slot for one of Forebay's own jobs, which carry out part of another's commit
--   'settled:FATE'              a worker to tell its chain, chord or errbacks how it has ended without a run
--   'permit:MODEL:POOL:A,B'     a permit at server A or B, for a running job. Such asks wait in the queue named ''.
--                               A '*' in front of a server says that it is preferred
-- A suspect's need has 'suspect:' in front.
-- A "pool" is what tenants compete for: the servers of one base model, or else the workers' slots.
-- A gateway holds permits as a worker does, under a name that starts with 'gateway-'.
-- A "flow" is 'LANE:TENANT'.

local PREFIX = 'forebay:v1:'
local LANES = {'critical', 'default', 'batch', 'sheddable'}

local SEQUENCE = PREFIX .. 'sequence' -- counter: orders arrivals and turns
local BACKLOG = PREFIX .. 'backlog'   -- hash: queue -> jobs accepted and not finished
local DELAYED = PREFIX .. 'delayed'   -- zset: job id -> when it is due, ms
local EXPIRING = PREFIX .. 'expiring' -- zset: job id -> when it expires, ms
local DEPTHS = PREFIX .. 'depths'     -- hash: 'LANE:KIND:NAME' of a need -> jobs and asks that wait
local FLOWS = PREFIX .. 'flows'       -- hash: flow, or '*' for all -> jobs that have no outcome yet
local FLOW_BYTES = FLOWS .. ':bytes'  -- hash: the same -> the size of their messages
local SHED = PREFIX .. 'shed'         -- zset: tenant -> the size of its evictable jobs, over its weight
local SHED_SIZES = SHED .. ':sizes'   -- hash: tenant -> that size
local STOCK = PREFIX .. 'stock'       -- hash: server -> the sequences that its permits are for
local STOCK_EXTRA = STOCK .. ':extra' -- hash: server -> those of them beyond the first of each permit
local STOCK_SIZES = STOCK .. ':sizes' -- hash: server -> their size
local STOCK_PLAIN = STOCK .. ':plain' -- hash: server -> the sequences that are not critical
local STOCK_LANES = STOCK .. ':lanes' -- hash: 'LANE:KIND:NAME' of a need -> permits out
local IN_FLIGHT = PREFIX .. 'flying'  -- hash: 'requests:TENANT' or 'tasks:TENANT' -> what counts against its cap
local WANTS = PREFIX .. 'wants'       -- hash: worker -> JSON, the needs for which it has slots and found no stock
local POLICIES = PREFIX .. 'policies' -- hash: worker -> JSON, its settings for scheduling, and when it first joined
local POLICY = PREFIX .. 'policy'     -- string: JSON, those settings merged. It stays when the last worker leaves
local WEIGHTS = PREFIX .. 'weights'   -- hash: tenant -> the weight in those settings
local TENANTS = PREFIX .. 'tenants'   -- hash: tenant -> JSON, what `forebay tenant` has set
local EVENTS = PREFIX .. 'events'     -- hash: a kind of refusal or eviction -> how many so far
local WORKERS = PREFIX .. 'workers'   -- zset: worker -> when its leases and permits lapse, ms
local STEPS = PREFIX .. 'steps'       -- hash: worker -> number of its last call
local IDLE_WORKERS = PREFIX .. 'hungry'     -- flag: a worker has free slots and found no job
local BLOCKED_WORKERS = PREFIX .. 'starved'   -- flag: something waits only because the stock is full
local MODELS = PREFIX .. 'models'     -- set: every model that a server has ever offered
local DIRECTORY = PREFIX .. 'directory' -- string: JSON, tenant -> URL of a server in the fleet -> its key
local PAUSED = PREFIX .. 'paused'     -- set: queues from which nothing is claimed
local GRACED = PREFIX .. 'graced'     -- set: workers not heard from since Redis was away
local REPORTS = PREFIX .. 'reports'   -- hash: worker -> JSON in which it describes itself and its servers
local SUSPECT_SLOTS = PREFIX .. 'seats'       -- hash: worker -> token of the one suspect that it has at work
local WATCHED = PREFIX .. 'watched'   -- set: servers that have a suspect's request
local CHORDS = PREFIX .. 'chords'     -- hash: group id -> unfinished jobs that its chord depends on
local GROUPS = PREFIX .. 'groups'     -- hash: id of a group or a delay_many -> its unfinished jobs
local ENDED_GROUPS = GROUPS .. ':ended' -- zset: such an id -> when it ended, ms, until all its results have an expiry
local ALIASES = PREFIX .. 'aliases'   -- hash: job id -> JSON, other ids that are to get its outcome
local UNLIMITED = PREFIX .. 'unlimited' -- flag, for a second: Redis has no maxmemory
local OVERDRAWN = PREFIX .. 'overdrawn' -- string: the memory in use when a critical job first found Redis full
local FREED = PREFIX .. 'freed'       -- hash: the 'bytes' of results that were forgotten while Redis was nearly full
local HOLDING = PREFIX .. 'holding'   -- flag, for some seconds: jobs are being held back for want of memory
local IN_DOUBT = PREFIX .. 'in_doubt' -- flag: a script has failed, so the stock is to be counted again
local TOTALS = PREFIX .. 'totals'     -- hash: 'accepted' or an outcome -> how many so far
local SAMPLES = PREFIX .. 'samples'   -- list: JSON [ms, TOTALS], newest first, from which rates are taken
-- string: JSON, how long results and dead letters are kept, by the newest worker
local RETENTION = PREFIX .. 'keeping'
local DEAD = PREFIX .. 'dead'         -- zset: dead letter -> when it failed, ms
local DEAD_FACTS = DEAD .. ':facts'   -- hash: dead letter -> JSON
local DEAD_MESSAGES = DEAD .. ':messages' -- hash: dead letter -> its message
local DEAD_BYTES = DEAD .. ':bytes'   -- counter: the size of both hashes' values
local NOTHING = PREFIX .. 'nothing'   -- never exists
local BATCHES = PREFIX .. 'batches'   -- zset: batch -> when its count of unread rows lapses, ms
local UNREAD = PREFIX .. 'unread'     -- hash: batch -> rows not yet enqueued
local ASKING = PREFIX .. 'asking'     -- flag: a gateway has asked for a permit lately
local API_KEYS = PREFIX .. 'api_keys' -- hash: SHA-256 of a key -> JSON, whose it is. A revoked one stays
local WEBHOOKS = PREFIX .. 'notices'   -- zset: JSON, a webhook to send -> when to try next, ms
local WEBHOOK_TRIES = WEBHOOKS .. ':tries' -- hash: the same -> tries so far
local WAKE = PREFIX .. 'wake'         -- channel: '*' calls every worker; otherwise '+' or '-' and a worker

-- hash: message, queue, lane, need, tenant, sequence, since (when it was first due, ms); and where they apply bytes
-- (while it counts against the capacity), size (JSON: tokens, bytes, most output tokens, the user's own, sequences),
-- shed (its part of SHED_SIZES), notice (for NOTICES), expires, attempts, has_run, streams, deaths, deaths_at_rest,
-- chords and groups (JSON ids), followers (the fates that others have to be told of, comma-separated) and child:NAME
-- (reruns.lua)
local function job_key(id) return PREFIX .. 'job:' .. id end
-- string: digest of the arguments of the job that was submitted under a `key`
local function digest_key(id) return PREFIX .. 'digest:' .. id end
-- string: the job ended a moment ago and stored no outcome. Empty if it was ignored, retried or replaced
local function ended_key(id) return PREFIX .. 'ended:' .. id end
-- string, empty: the job had an outcome, which may since have expired
local function trace_key(id) return PREFIX .. 'trace:' .. id end
-- hash, with a maxmemory: the bytes that the end of 'each' job of the need adds, and that all have added 'lately'
local function growth_key(need) return PREFIX .. 'growth:' .. need end
-- list: the ended jobs of a group, whose results have no expiry yet
local function members_key(group) return PREFIX .. 'members:' .. group end
-- list: the worker and token of the run that streams the job's answer, and then its segments. Also a channel
local function segments_key(id) return PREFIX .. 'pieces:' .. id end
-- zset: need -> its last turn; holds the needs that have waiting jobs
local function needs_key(queue, lane) return PREFIX .. 'needs:' .. queue .. ':' .. lane end
local function group_of(queue, lane, need) return queue .. ':' .. lane .. ':' .. need end
-- zset: tenant -> its virtual time when last looked at, -1 if it has just joined, or inf while it is at its cap
local function tenants_key(group) return PREFIX .. 'tenants:' .. group end
-- zset: job id or ask -> sequence; one tenant's waiting jobs, first in first out
local function line_key(group, tenant) return PREFIX .. 'line:' .. group .. ':' .. tenant end
-- set: the groups in which the tenant is at its cap
local function parked_key(tenant) return PREFIX .. 'parked:' .. tenant end
-- zset: job id -> sequence; the tenant's sheddable jobs that wait or are delayed
local function evictable_key(tenant) return PREFIX .. 'evictable:' .. tenant end
-- hashes of numbers, whose fields are described in accounts.lua and stock.lua
local function pool_key(pool) return PREFIX .. 'pool:' .. pool end
local function account_key(pool, lane, tenant) return PREFIX .. 'account:' .. pool .. ':' .. lane .. ':' .. tenant end
local function server_key(server) return PREFIX .. 'server:' .. server end
-- hash: 'TENANT:MODEL:' and 'requests', 'input' or 'output' -> how many on that day, YYYY-MM-DD
local function usage_key(day) return PREFIX .. 'usage:' .. day end
-- 'usage:gpu:DAY' is a hash that the fleet's operator writes: 'TENANT:POOL:TIER' -> JSON [GPU-hours, cost]
-- hashes: tenant -> tokens in that month, YYYY-MM, and in that step of time, where '*' is all tenants
local function spent_key(month) return PREFIX .. 'usage:' .. month end
local function pace_key(step) return PREFIX .. 'usage:pace:' .. step end
-- hash: a tenant's use of its rates, described in usage.lua
local function rate_key(tenant) return PREFIX .. 'usage:rate:' .. tenant end
-- hash: job id -> token
local function leases_key(worker) return PREFIX .. 'worker:' .. worker .. ':leases' end
-- hash: permit -> JSON, its server and all that was counted and charged for it
local function permits_key(worker) return PREFIX .. 'worker:' .. worker .. ':permits' end
-- hash: permit -> JSON [lane, need, tenant, size, when it was asked for, whether by a task]; those asked for and not
-- yet granted
local function asks_key(worker) return PREFIX .. 'worker:' .. worker .. ':asks' end
-- list: permit, server, ms waited, whether a bypass, ...; those granted and not yet collected
local function grants_key(worker) return PREFIX .. 'worker:' .. worker .. ':grants' end
-- list: tokens of the leases that were revoked, until the worker collects them
local function stops_key(worker) return PREFIX .. 'worker:' .. worker .. ':stops' end
-- Celery's own. '' is the header, '.s' its size, '.t' what was added to it, '.j' the parts, '.d' who was counted.
local function chord_key(group, suffix) return 'celery-taskset-meta-' .. group .. suffix end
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
