-- Writes that wait for the script's end, so that many changes take one command.

local last_steps, is_pending = {}, {}

-- Has the epilogue call a function once, even if the script fails.
local function finally(step)
  if not is_pending[step] then is_pending[step], last_steps[#last_steps + 1] = true, step end
end

local sets = {}

local function write_sets()
  for key, members in pairs(sets) do
    local added, removed = {}, {}
    for member, is_in in pairs(members) do table.insert(is_in and added or removed, member) end
    call_for_all('SADD', key, added)
    call_for_all('SREM', key, removed)
  end
end

local function set_member(key, member, is_in)
  if not sets[key] then
    sets[key] = {}
    finally(write_sets)
  end
  sets[key][member] = is_in
end

local sequence, last_reserved, reserved = 0, 0, 2

-- Returns the next sequence number. They are reserved in blocks, which is where a full Redis refuses a new job.
local function next_sequence()
  if sequence == last_reserved then
    reserved = math.min(reserved * 4, 1024)
    last_reserved = redis.call('INCRBY', SEQUENCE, reserved)
    sequence, has_written = last_reserved - reserved, true
  end
  sequence = sequence + 1
  return sequence
end

-- Returns a number that no earlier one is above, and that every later one is.
local function latest_sequence() return sequence > 0 and sequence or flags().sequence end

local function add(fields, name, by) fields[name] = (fields[name] or 0) + by end

-- Calls the last steps. `attempt` calls a function, so that one bad key does not stop the other writes.
local function take_last_steps(attempt)
  for _, step in ipairs(last_steps) do
    is_pending[step] = nil
    attempt(step)
  end
end
