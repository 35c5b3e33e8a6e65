-- Small records, such as accounts and batches. They share one hash, so that one command reads or writes many.
--
-- A record that is kept for a while has `lapses_at`, in ms. After that it reads as empty, until a sweep removes it.

local LAPSE_STEP_MS = 60000
local SWEPT_AT_ONCE, MOST_SWEEPS = 200, 25

local packed, records, lifetimes, expected = {}, {}, {}, {}

-- Says that a record will be needed, so that it is read with the next one.
local function expect_record(name)
  if packed[name] == nil then packed[name], expected[#expected + 1] = true, name end
end

local function unpacked(text)
  local fields = text and cmsgpack.unpack(text)
  return fields and (not fields.lapses_at or fields.lapses_at > now_ms()) and fields or {}
end

-- Returns a record only to be read.
local function peek_record(name)
  if records[name] then return records[name] end
  expect_record(name)
  if packed[name] == true then
    for i, text in ipairs(call_for_all('HMGET', RECORDS, expected)) do packed[expected[i]] = text end
    expected = {}
  end
  return unpacked(packed[name])
end

-- Returns a record as a table, which the script may change. It is kept for about `seconds` from now, or for good.
local function record(name, seconds)
  if not records[name] then records[name], lifetimes[name] = peek_record(name), seconds end
  return records[name]
end

local function drop_record(name)
  local fields = record(name)
  for field in pairs(fields) do fields[field] = nil end
end

local function is_same(one, other)
  if type(one) ~= 'table' or type(other) ~= 'table' then return one == other end
  for key, value in pairs(one) do
    if not is_same(value, other[key]) then return false end
  end
  for key in pairs(other) do
    if one[key] == nil then return false end
  end
  return true
end

local function write_records()
  local changed, removed = {}, {}
  for name, fields in pairs(records) do
    -- An equal table can pack differently. That costs little, but a script that only reads must not write.
    if has_written or not is_same(fields, unpacked(packed[name])) then
      if not next(fields) then
        removed[#removed + 1] = packed[name] and name or nil
      else
        if lifetimes[name] then
          fields.lapses_at = math.ceil(now_ms() / LAPSE_STEP_MS) * LAPSE_STEP_MS + 1000 * lifetimes[name]
        end
        local text = cmsgpack.pack(fields)
        if text ~= packed[name] then append(changed, name, text) end
      end
    end
  end
  call_for_all('HSET', RECORDS, changed)
  call_for_all('HDEL', RECORDS, removed)
end

-- Removes some records that have lapsed. It goes on while it finds many, and returns whether it had to stop.
local function sweep_records()
  local sweep = record(SWEEP)
  for _ = 1, MOST_SWEEPS do
    local scan, lapsed = redis.call('HSCAN', RECORDS, sweep.cursor or 0, 'COUNT', SWEPT_AT_ONCE), {}
    for i = 1, #scan[2], 2 do
      local name = scan[2][i]
      if packed[name] == nil and not next(unpacked(scan[2][i + 1])) then lapsed[#lapsed + 1] = name end
    end
    call_for_all('HDEL', RECORDS, lapsed)
    sweep.cursor = scan[1] ~= '0' and scan[1] or nil
    if not sweep.cursor or #lapsed < SWEPT_AT_ONCE / 10 then return false end
  end
  return true
end
