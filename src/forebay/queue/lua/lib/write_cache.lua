-- Counters, sets and small records. A script changes them many times, so they are written once, at its end.

local counters, records, lifetimes, sets = {}, {}, {}, {}

-- Returns the hash and the field of a counter. `key` is a hash of its own, or a section of COUNTS.
local function address_of(key, field)
  if string.byte(key, -1) == string.byte(':') then return COUNTS, key .. field end
  return key, field
end

-- A claim reads each server's counters for each job, so an address is worked out only once.
local counters_of = memoize(function(key)
  return memoize(function(field)
    local hash, name = address_of(key, field)
    counters[hash] = counters[hash] or {}
    counters[hash][name] = counters[hash][name] or {hash = hash, name = name, change = 0}
    return counters[hash][name]
  end)
end)

-- Adds to a counter. With `seconds`, its hash is kept for that long from this change on.
local function count(key, field, by, seconds)
  if seconds then lifetimes[key] = seconds end
  local entry = counters_of(key)(field)
  entry.change = entry.change + by
end

local function counted(key, field)
  local entry = counters_of(key)(field)
  entry.stored = entry.stored or tonumber(redis.call('HGET', entry.hash, entry.name)) or 0
  return entry.stored + entry.change
end

local all_counts = memoize(function() return redis.call('HGETALL', COUNTS) end)

-- Returns a section of COUNTS as it was before this script, by field and as a list of fields and counts.
local function counts_in(section)
  local all, counts, flat = all_counts(), {}, {}
  for i = 1, #all, 2 do
    local field = string.sub(all[i], 1, #section) == section and string.sub(all[i], #section + 1)
    if field and field ~= '*' then
      counts[field] = tonumber(all[i + 1])
      append(flat, field, all[i + 1])
    end
  end
  return counts, flat
end

local function set_member(key, member, is_in)
  sets[key] = sets[key] or {}
  sets[key][member] = is_in
end

local stored_sequence, last_sequence

-- Returns the next sequence number. The first is written at once, which is where a full Redis refuses a new job.
local function next_sequence()
  stored_sequence = stored_sequence or redis.call('INCR', SEQUENCE)
  last_sequence = last_sequence and last_sequence + 1 or stored_sequence
  return last_sequence
end

-- Returns a hash as a table. Once changed it is kept for `seconds`, or for good.
local function record(key, seconds)
  if not records[key] then
    local stored, fields, flat = {}, {}, redis.call('HGETALL', key)
    for i = 1, #flat, 2 do
      stored[flat[i]] = tonumber(flat[i + 1]) or flat[i + 1]
      fields[flat[i]] = stored[flat[i]]
    end
    records[key] = {stored = stored, fields = fields, seconds = seconds}
  end
  return records[key].fields
end

local function add(fields, name, by) fields[name] = (fields[name] or 0) + by end

-- Writes the counters, and removes each that has come to 0.
local function write_counters(key, entries)
  local changed = {}
  for field, entry in pairs(entries) do
    if entry.change ~= 0 then changed[#changed + 1] = field end
  end
  if #changed <= 2 then
    for _, field in ipairs(changed) do
      if redis.call('HINCRBY', key, field, entries[field].change) <= 0 then redis.call('HDEL', key, field) end
    end
    return
  end
  local stored, kept, removed = call_for_all('HMGET', key, changed), {}, {}
  for _, field in ipairs(changed) do
    local value = (stored[field] or 0) + entries[field].change
    if value > 0 then append(kept, field, string.format('%d', value)) else removed[#removed + 1] = field end
  end
  call_for_all('HSET', key, kept)
  call_for_all('HDEL', key, removed)
end

local function write_record(key, entry)
  local changed = {}
  for field, value in pairs(entry.fields) do
    if value ~= entry.stored[field] then append(changed, field, value) end
  end
  for field in pairs(entry.stored) do
    if entry.fields[field] == nil then redis.call('HDEL', key, field) end
  end
  if changed[1] then redis.call('HSET', key, unpack(changed)) end
  if changed[1] and entry.seconds then redis.call('EXPIRE', key, entry.seconds) end
end

local function write_set(key, members)
  local added, removed = {}, {}
  for member, is_in in pairs(members) do table.insert(is_in and added or removed, member) end
  call_for_all('SADD', key, added)
  call_for_all('SREM', key, removed)
end

-- Writes all that is cached. `attempt` calls a function, so that one bad key does not stop the other writes.
local function flush_writes(attempt)
  if last_sequence ~= stored_sequence then attempt(redis.call, 'INCRBY', SEQUENCE, last_sequence - stored_sequence) end
  for key, entries in pairs(counters) do
    attempt(write_counters, key, entries)
    if lifetimes[key] then attempt(redis.call, 'EXPIRE', key, lifetimes[key]) end
  end
  for key, entry in pairs(records) do attempt(write_record, key, entry) end
  for key, members in pairs(sets) do attempt(write_set, key, members) end
end
