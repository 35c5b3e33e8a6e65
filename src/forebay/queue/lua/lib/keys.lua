-- Every key of the queue. Those of the gateway's files and batches are in records.lua.
--
-- A key's prefix is the format version that last changed it. So what lasts, such as usage and API keys, needs no
-- migration, and the waiting jobs of two versions never mix. take_over.lua moves those of format 1.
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
-- A "subqueue" is 'QUEUE:LANE:NEED'. In it each tenant has a "line" for each of its batches, and one for its loose jobs.
-- The lines of many needs with the same servers take their turns in one subqueue, whose need is 'shared:RULE'.

local V1 = 'forebay:v1:'
local V2 = 'forebay:v2:'
local LANES = {'critical', 'default', 'batch', 'sheddable'}
local RANKS = {critical = 1, default = 2, batch = 3, sheddable = 4}

-- hash: the counters that most scripts change, so that one command reads them and one writes them. A field starts
-- with one of these sections.
local COUNTS = V2 .. 'counts'
local BACKLOG = 'backlog:'         -- queue, or '*' for all -> jobs accepted and not finished
local WAITING = 'waiting:'         -- 'SUBQUEUE:TENANT' -> the jobs and asks in its lines
local HELD = 'held:'               -- the same -> those of them whose batch is held
local UNSENT = 'unsent:'           -- '1' if held or '0', ':SUBQUEUE:TENANT' -> rows that batches have yet to send
local DEPTHS = 'depths:'           -- 'LANE:KIND:NAME' of a need -> jobs and asks that wait
local FLOWS = 'flows:'             -- flow, or '*' for all -> jobs that have no outcome yet
local FLOW_BYTES = 'flow_bytes:'   -- the same -> the size of their messages
local SHED_SIZES = 'shed:'         -- tenant -> the size of its evictable jobs
local STOCK = 'stock:'             -- server -> the sequences that its permits are for
local STOCK_EXTRA = 'stock_extra:' -- server -> those of them beyond the first of each permit
local STOCK_SIZES = 'stock_sizes:' -- server -> their size
local STOCK_PLAIN = 'stock_plain:' -- server -> the sequences that are not critical
local STOCK_LANES = 'stock_lanes:' -- 'LANE:KIND:NAME' of a need -> permits out
local IN_FLIGHT = 'flying:'        -- 'requests:TENANT' or 'tasks:TENANT' -> what counts against its cap

-- hash: name -> a small record in MessagePack. The names are made by the functions below that end in _name.
local RECORDS = V2 .. 'records'
local SEQUENCE = V1 .. 'sequence' -- counter: orders arrivals and turns
local DELAYED = V2 .. 'delayed'   -- zset: job id -> when it is due, ms
local EXPIRING = V2 .. 'expiring' -- zset: job id -> when it expires, ms
local SHED = V2 .. 'shed'         -- zset: tenant -> the size of its evictable jobs, over its weight
local WANTS = V2 .. 'wants'       -- hash: worker -> JSON, the needs for which it has slots and found no stock
local POLICIES = V2 .. 'policies' -- hash: worker -> JSON, its settings for scheduling, and when it first joined
local POLICY = V1 .. 'policy'     -- string: JSON, those settings merged. It stays when the last worker leaves
local WEIGHTS = V1 .. 'weights'   -- hash: tenant -> the weight in those settings
local TENANTS = V1 .. 'tenants'   -- hash: tenant -> JSON, what `forebay tenant` has set
local EVENTS = V1 .. 'events'     -- hash: a kind of refusal or eviction -> how many so far
local WORKERS = V2 .. 'workers'   -- zset: worker -> when its leases and permits lapse, ms
local IDLE_WORKERS = V2 .. 'idle_workers' -- flag: a worker has free slots and found no job
local BLOCKED_WORKERS = V2 .. 'blocked_workers' -- string: something waits only for stock, and since when, ms
local MODELS = V1 .. 'models'     -- set: every model that a server has ever offered
local DIRECTORY = V1 .. 'directory' -- string: JSON, tenant -> URL of a server in the fleet -> its key
local PAUSED = V1 .. 'paused'     -- set: queues from which nothing is claimed
local GRACED = V2 .. 'graced'     -- set: workers not heard from since Redis was away
local REPORTS = V2 .. 'reports'   -- hash: worker -> JSON in which it describes itself and its servers
local SUSPECT_SLOTS = V2 .. 'suspect_slots' -- hash: worker -> token of the one suspect that it has at work
local WATCHED = V2 .. 'watched'   -- set: servers that have a suspect's request
local PREFIXES = V2 .. 'prefixes' -- hash: the start of a prompt -> the servers that have had it, as prefixes.lua says
local OLD_PREFIXES = PREFIXES .. ':old'   -- hash: the generation before that
local HELD_PREFIXES = PREFIXES .. ':held' -- hash: 'SERVER:PREFIX' -> the permits that share it
local CHORDS = V1 .. 'chords'     -- hash: group id -> unfinished jobs that its chord depends on
local GROUPS = V2 .. 'groups'     -- hash: id of a group or a delay_many -> its unfinished jobs
local ENDED_GROUPS = GROUPS .. ':ended' -- zset: such an id -> when it ended, ms, until all its results have an expiry
local ALIASES = V2 .. 'aliases'   -- hash: job id -> JSON, other ids that are to get its outcome
local UNLIMITED = V2 .. 'unlimited' -- flag, for a second: Redis has no maxmemory
local OVERDRAWN = V2 .. 'overdrawn' -- string: the memory in use when a critical job first found Redis full
local FREED = 'freed'             -- record: the 'bytes' of results that were forgotten while Redis was nearly full
local HOLDING = V2 .. 'holding'   -- flag, for some seconds: jobs are being held back for want of memory
local IN_DOUBT = V2 .. 'in_doubt' -- flag: a script has failed, so the stock is to be counted again
local TOTALS = V1 .. 'totals'     -- hash: 'accepted', an outcome, or 'saved' for requests -> how many so far
local SAMPLES = V1 .. 'samples'   -- list: JSON [ms, TOTALS], newest first, from which rates are taken
-- string: JSON, how long results and dead letters are kept, by the newest worker
local RETENTION = V1 .. 'keeping'
local DEAD = V1 .. 'dead'         -- zset: dead letter -> when it failed, ms
local DEAD_FACTS = DEAD .. ':facts'   -- hash: dead letter -> JSON
local DEAD_MESSAGES = DEAD .. ':messages' -- hash: dead letter -> its message
local DEAD_BYTES = DEAD .. ':bytes'   -- counter: the size of both hashes' values
local NOTHING = V1 .. 'nothing'   -- never exists
local SHARED_LINES = V2 .. 'shared_lines' -- hash: a line's key -> the shared subqueue in which it has its turns
local BATCHES = V2 .. 'batches'   -- zset: batch -> when it was made, ms
local OPEN_BATCHES = BATCHES .. ':open' -- zset: the same, for those that have not ended
local FED_BATCHES = BATCHES .. ':fed'   -- zset: batch that may get more jobs -> when its sender counts as gone, ms
local HELD_BATCHES = BATCHES .. ':held' -- set: batches whose lines get no turns
local STOPPING_BATCHES = BATCHES .. ':stopping' -- set: batches that were cancelled or have expired, and have not ended
local EXPIRING_BATCHES = BATCHES .. ':expiring' -- zset: batch whose rows expire at its deadline -> that time, ms
local ENDED_BATCHES = BATCHES .. ':ended' -- zset: batch -> when its record is removed, ms
local PLANNER = V2 .. 'planner'   -- string, for some seconds: the worker that makes the batches' forecasts
local LIVE = V2 .. 'live'         -- hash: gateway -> JSON [its live requests, until when that holds, ms]
local ASKING = V2 .. 'asking'     -- flag: a gateway has asked for a permit lately
local API_KEYS = V1 .. 'api_keys' -- hash: SHA-256 of a key -> JSON, whose it is. A revoked one stays
local V1_BACKLOG = V1 .. 'backlog' -- hash: queue -> jobs of format 1 that no worker has taken over or finished
local WEBHOOKS = V1 .. 'notices'   -- zset: JSON, a webhook to send -> when to try next, ms
local WEBHOOK_TRIES = WEBHOOKS .. ':tries' -- hash: the same -> tries so far
local UNSETTLED = V2 .. 'unsettled' -- zset: a stored response that a gateway has to see to -> when, ms
local PROBLEMS = V2 .. 'problems' -- hash: a problem -> when it was first seen, ms; and '' -> the last look
local HISTORY = V2 .. 'history:'  -- with a step in seconds, a list: JSON, the servers at each such step, newest first
local WAKE = V2 .. 'wake'         -- channel: '*' calls every worker; otherwise '+' or '-' and a worker

-- string, in MessagePack: queue, lane, need, tenant, sequence, since (when it was first due, ms) and bytes; and where
-- they apply size (tokens, bytes, most output tokens, the user's own, sequences, prefixes), shed (its part of
-- SHED_SIZES), notice (JSON: for WEBHOOKS, or with no url for UNSETTLED), expires, attempts, has_run, has_digest,
-- has_children, streams, deaths, deaths_at_rest, chords, groups, followers (the fates that others have to be told of,
-- with commas) and batch
local function job_key(id) return V2 .. 'job:' .. id end
-- string: a job's Celery message
local function message_key(id) return V2 .. 'message:' .. id end
-- hash: a child's name -> JSON, the ids that it was first sent with
local function children_key(id) return V2 .. 'children:' .. id end
local function v1_job_key(id) return V1 .. 'job:' .. id end
-- string: the job that runs this one's dead letter again
local function retry_key(id) return V2 .. 'retry:' .. id end
-- record, described in batches.lua
local function batch_name(id) return 'batch:' .. id end
-- hash: 'use:DAY:MODEL:' and 'requests', 'input', 'cached' or 'output' -> how many; 'failed:CAUSE' -> rows; and
-- 'row:CAUSE:N' -> one of the first of those
local function report_key(id) return V2 .. 'batch:' .. id .. ':report' end
-- set: the batch's jobs that are in no line, and so run or are delayed
local function started_key(id) return V2 .. 'batch:' .. id .. ':started' end
-- set: the subqueues in which the batch has a line
local function its_lines_key(id) return V2 .. 'batch:' .. id .. ':lines' end
-- list: all the jobs of a delay_many
local function rows_key(id) return V2 .. 'batch:' .. id .. ':rows' end
-- zset: as BATCHES, for one tenant
local function batches_key(tenant) return BATCHES .. ':of:' .. tenant end
-- string: the latest batch of a command's input and output, or of its output alone
local function run_key(run) return V2 .. 'run:' .. run end
-- string: digest of the arguments of the job that was submitted under a `key`
local function digest_key(id) return V1 .. 'digest:' .. id end
-- string: the job ended a moment ago and stored no outcome. Empty if it was ignored, retried or replaced
local function ended_key(id) return V1 .. 'ended:' .. id end
-- string, empty: the job had an outcome, which may since have expired
local function trace_key(id) return V1 .. 'trace:' .. id end
-- record, with a maxmemory: the bytes that the end of 'each' job of the need adds, and that all have added 'lately'
local function growth_name(need) return 'growth:' .. need end
-- list: the ended jobs of a group, whose results have no expiry yet
local function members_key(group) return V2 .. 'members:' .. group end
-- list: the worker and token of the run that streams the job's answer, and then its segments. Also a channel
local function segments_key(id) return V1 .. 'pieces:' .. id end
local function group_of(queue, lane, need) return queue .. ':' .. lane .. ':' .. need end
local function parts_of(group) return string.match(group, '^([^:]*):([^:]*):(.*)$') end
-- zset: a subqueue that has a line which is not held -> its last turn, or a negative mark (subqueues.lua)
local function subqueues_key(queue) return V2 .. 'subqueues:' .. queue end
-- zset: tenant -> its virtual time when last looked at, -1 if it has just joined, or inf while it is at its cap
local function tenants_key(group) return V2 .. 'tenants:' .. group end
-- zset: a line that is not held -> its virtual time among the tenant's. A line is named by its batch, which is '' for
-- loose jobs, and in a shared subqueue by 'BATCH NEED'
local function lines_key(group, tenant) return V2 .. 'lines:' .. group .. ':' .. tenant end
-- zset: job id or ask -> sequence; one line, first in first out
local function line_key(group, tenant, batch) return V2 .. 'line:' .. group .. ':' .. tenant .. ':' .. batch end
-- set: the groups in which the tenant is at its cap
local function parked_key(tenant) return V2 .. 'parked:' .. tenant end
-- zset: job id -> sequence; the tenant's sheddable jobs that wait or are delayed
local function evictable_key(tenant) return V2 .. 'evictable:' .. tenant end
-- records, whose fields are described in accounts.lua and stock.lua
local function pool_name(pool) return 'pool:' .. pool end
local function lane_name(pool, lane) return 'lane:' .. pool .. ':' .. lane end
local function account_name(pool, lane, tenant) return 'account:' .. pool .. ':' .. lane .. ':' .. tenant end
local function server_name(server) return 'server:' .. server end
-- zset, for a moment: a server of a rule that has many -> its load, as server_lists.lua says
local function loads_key(rule) return V2 .. 'loads:' .. rule end
local SURVEYS = 'surveys' -- record: such a rule -> when a claim last read all its servers, and their stock and weight
local RULES_HELD = 'rules' -- record: the rule of a shared subqueue -> when a worker that has it last claimed, ms
local PREFIX_SIZES = 'prefixes' -- record: the `size` of PREFIXES, and until when it and the old one are kept
local SWEEP = 'sweep' -- record: the `cursor` of the search for records that have lapsed
-- hash: 'TENANT:MODEL:' and 'requests', 'input', 'cached' or 'output' -> how many on that day, YYYY-MM-DD
local function usage_key(day) return V1 .. 'usage:' .. day end
-- 'usage:gpu:DAY' is a hash that the fleet's operator writes: 'TENANT:POOL:TIER' -> JSON [GPU-hours, cost]
-- hashes: tenant -> tokens in that month, YYYY-MM, and in that step of time, where '*' is all tenants
local function spent_key(month) return V1 .. 'usage:' .. month end
local function pace_key(step) return V1 .. 'usage:pace:' .. step end
-- record: a tenant's use of its rates, described in usage.lua
local function rate_name(tenant) return 'rate:' .. tenant end
-- string: the number of a worker's last call
local function step_key(worker) return V2 .. 'step:' .. worker end
-- hash: job id -> token
local function leases_key(worker) return V2 .. 'worker:' .. worker .. ':leases' end
-- hash: permit -> MessagePack, its server and all that was counted and charged for it
local function permits_key(worker) return V2 .. 'worker:' .. worker .. ':permits' end
-- hash: permit -> JSON [lane, need, tenant, size, when it was asked for, whether by a task, batch]; those asked for
-- and not yet granted
local function asks_key(worker) return V2 .. 'worker:' .. worker .. ':asks' end
-- list: permit, server, ms waited, whether a bypass, ...; those granted and not yet collected
local function grants_key(worker) return V2 .. 'worker:' .. worker .. ':grants' end
-- list: tokens of the leases that were revoked, until the worker collects them
local function stops_key(worker) return V2 .. 'worker:' .. worker .. ':stops' end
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
