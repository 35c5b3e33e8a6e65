-- Which servers have had the start of a prompt. Every worker and gateway reads the same index, in its claim.
--
-- A request's size lists its "prefixes", shortest first. Each is a hash of 8 characters, and then its length in blocks.
-- A prefix's "entry" has two digits for its "uses", the requests whose longest known prefix it was, and then a short id
-- for each of its servers. It is '' if there are none. The index has two generations, and the older is dropped when the
-- newer is full.

local TOKENS_A_BLOCK, SHORT_ID = 64, 4
-- A prefix earns one more server with each so many uses, and at so many servers counts as being at all.
local USES_A_SERVER, MOST_SERVERS = 8, 8
local MOST_PREFIXES, BYTES_A_PREFIX, SHARE_OF_MEMORY, PREFIX_SECONDS = 65536, 80, 0.01, 3600

local entries, stored, unread, changed = {}, {}, {}, {}

local function tokens_in(prefix) return string.sub(prefix, 9) * TOKENS_A_BLOCK end

local short_id = memoize(function(name) return string.sub(redis.sha1hex(name), 1, SHORT_ID) end)

local function expect_prefixes(prefixes)
  for i = 1, #prefixes do
    if entries[prefixes[i]] == nil then entries[prefixes[i]], unread[#unread + 1] = false, prefixes[i] end
  end
end

local function read_prefixes()
  local missing, has_old = {}, (record(PREFIX_SIZES).old_until or 0) > now_ms()
  for i, entry in ipairs(call_for_all('HMGET', PREFIXES, unread)) do
    entries[unread[i]], stored[unread[i]] = entry or '', entry or nil
    if has_old and not entry then missing[#missing + 1] = unread[i] end
  end
  for i, entry in ipairs(call_for_all('HMGET', OLD_PREFIXES, missing)) do entries[missing[i]] = entry or '' end
  unread = {}
end

-- Returns the entry of a prefix that is expected.
local function entry_of(prefix)
  if not entries[prefix] then read_prefixes() end
  return entries[prefix]
end

local function uses_of(entry) return tonumber(string.sub(entry, 1, 2)) end
local function is_everywhere(entry) return #entry >= 2 + MOST_SERVERS * SHORT_ID end

local function ids_in(entry)
  local ids = {}
  for at = 3, #entry, SHORT_ID do ids[#ids + 1] = string.sub(entry, at, at + SHORT_ID - 1) end
  return ids
end

local function has_had(name, entry)
  for at = 3, #entry, SHORT_ID do
    if string.sub(entry, at, at + SHORT_ID - 1) == short_id(name) then return true end
  end
  return is_everywhere(entry)
end

-- Returns the longest of the prefixes that the server has had, or that are also among the `others`.
local function shared_prefix(prefixes, name, others)
  for i = #prefixes, 1, -1 do
    local prefix, entry = prefixes[i], entry_of(prefixes[i])
    if entry ~= '' and has_had(name, entry) then return prefix end
    for j = 1, others and #others or 0 do
      if others[j] == prefix then return prefix end
    end
  end
end

local function write_prefixes()
  local fields = {}
  for prefix in pairs(changed) do
    if entries[prefix] ~= stored[prefix] then append(fields, prefix, entries[prefix]) end
  end
  if not fields[1] then return end
  local sizes, added, ms = record(PREFIX_SIZES), call_for_all('HSET', PREFIXES, fields), 1000 * PREFIX_SECONDS
  -- Its expiry is renewed only now and then, which is also when its size is read again.
  if (sizes.kept_until or 0) < now_ms() + 0.9 * ms then
    redis.call('EXPIRE', PREFIXES, PREFIX_SECONDS)
    sizes.size, sizes.kept_until = redis.call('HLEN', PREFIXES), now_ms() + ms
  else
    sizes.size = sizes.size + added
  end
  local room = memory() and memory().limit * SHARE_OF_MEMORY / BYTES_A_PREFIX or MOST_PREFIXES
  if sizes.size >= math.min(room, MOST_PREFIXES) then
    redis.call('UNLINK', OLD_PREFIXES)
    redis.call('RENAME', PREFIXES, OLD_PREFIXES)
    sizes.size, sizes.kept_until, sizes.old_until = nil, nil, sizes.kept_until
  end
end

local function note_prefixes(prefixes, name)
  local is_counted = false
  for i = #prefixes, 1, -1 do
    local entry = entry_of(prefixes[i])
    if entry == '' then
      entry = '00' .. short_id(name)
    else
      if not is_counted and uses_of(entry) < USES_A_SERVER * MOST_SERVERS then
        entry = string.format('%02d', uses_of(entry) + 1) .. string.sub(entry, 3)
      end
      entry, is_counted = has_had(name, entry) and entry or entry .. short_id(name), true
    end
    entries[prefixes[i]], changed[prefixes[i]] = entry, true
  end
  finally(write_prefixes)
end
