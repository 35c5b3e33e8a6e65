-- Counters. A script changes them many times, so they are read together and written once, at its end.
--
-- A counter is a field of a `key`, which is a hash of its own or a section of COUNTS. One at 0 is removed.

local hashes, counters = {}, {}

local function counters_of(key)
  local is_section = string.byte(key, -1) == string.byte(':')
  local name = is_section and COUNTS or key
  hashes[name] = hashes[name] or {all = {}, read = 0}
  counters[key] = {hash = hashes[name], name = name, prefix = is_section and key or '', fields = {}}
  return counters[key]
end

-- Adds to a counter, and returns it: its field in the hash, its change, and once it is read its stored value.
local function count(key, field, by)
  local of = counters[key] or counters_of(key)
  local counter = of.fields[field]
  if counter then
    counter[2] = counter[2] + by
  else
    counter = {of.prefix .. field, by, false}
    of.fields[field], of.hash.all[#of.hash.all + 1] = counter, counter
  end
  return counter
end

local function change_of(key, field) return count(key, field, 0)[2] end

-- Has a hash kept for so long from whenever it gets a new field. Call it after counting there.
local function keep_counters(key, seconds) hashes[key].seconds = seconds end

local function read_counters(name, unread)
  local fields = {}
  for i, counter in ipairs(unread) do fields[i] = counter[1] end
  for i, value in ipairs(call_for_all('HMGET', name, fields)) do unread[i][3] = tonumber(value) or 0 end
end

-- Returns a counter's value. All that the script has named in the same hash are read with it, so a `count` by 0 says
-- that one will be needed.
local function counted(key, field)
  local counter = count(key, field, 0)
  if not counter[3] then
    local hash, unread = counters[key].hash, {}
    for i = hash.read + 1, #hash.all do unread[#unread + 1] = hash.all[i] end
    read_counters(counters[key].name, unread)
    hash.read = #hash.all
  end
  return counter[3] + counter[2]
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

local function write_hash(name, hash)
  local changed, unread, kept, removed, added = {}, {}, {}, {}, 0
  for _, counter in ipairs(hash.all) do
    if counter[2] ~= 0 then
      changed[#changed + 1] = counter
      if not counter[3] then unread[#unread + 1] = counter end
    end
  end
  if #changed == 1 then
    local value = redis.call('HINCRBY', name, changed[1][1], changed[1][2])
    if value <= 0 then removed[1] = changed[1][1] elseif value == changed[1][2] then added = 1 end
  else
    read_counters(name, unread)
    for _, counter in ipairs(changed) do
      local value = counter[3] + counter[2]
      if value > 0 then append(kept, counter[1], string.format('%d', value)) else removed[#removed + 1] = counter[1] end
    end
    added = call_for_all('HSET', name, kept)
  end
  call_for_all('HDEL', name, removed)
  if added > 0 and hash.seconds then redis.call('EXPIRE', name, hash.seconds) end
end

local function write_counters(attempt)
  for name, hash in pairs(hashes) do attempt(write_hash, name, hash) end
end
