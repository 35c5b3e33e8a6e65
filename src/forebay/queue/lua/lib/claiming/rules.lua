-- How a worker can meet a need: with a permit at one of some servers, with none (true), or not now (false).
--
-- `call.rules` names a text with a line 'NEED RULE' for each need that the worker knows. RULE is '+' for true, '-' for
-- false, or the id of some servers, whose own line is '#ID POOL:SERVER,SERVER'. It is searched and not parsed, since a
-- claim looks at few of what may be thousands.

local MOST_SEARCHES, ID_LENGTH = 16, 10
local WANT_MS, HELD_MS = 2000, 3000

local searches, all_lines = 0, nil

local function line_for(name)
  local text = ARGV[call.rules]
  searches = searches + 1
  if searches == MOST_SEARCHES then
    all_lines = {}
    for its_name, value in string.gmatch(text, '(%S+) (%S+)') do all_lines[its_name] = value end
  end
  if all_lines then return all_lines[name] end
  local _, last = string.find(text, '\n' .. name .. ' ', 1, true)
  return last and string.sub(text, last + 1, string.find(text, '\n', last, true) - 1)
end

local function new_rule(text, id)
  local colon = string.find(text, ':', 1, true)
  return {id = id or string.sub(redis.sha1hex(text), 1, ID_LENGTH), text = text,
    pool = '+' .. string.sub(text, 1, colon - 1), names = string.sub(text, colon + 1)}
end

local rule_in = memoize(new_rule)

-- Returns the worker's rule with this id, or false if it has none.
local rule_with_id = memoize(function(id)
  local text = line_for('#' .. id)
  return text and new_rule(text, id) or false
end)

local own_rule = memoize(function(need)
  local value = line_for(need)
  return value and (value == '+' or value ~= '-' and rule_with_id(value))
end)

-- Returns the rule for a need of the worker's queues, or nil if it has none yet. An ask has its rule in its need, and
-- may also have a preferred server.
local function rule_for(queue, need)
  if queue ~= '' then return own_rule(need) end
  local text = string.match(need, '^permit:[^:]*:(.*)$')
  if not string.find(text, '*', 1, true) then return rule_in(text) end
  return rule_in((string.gsub(text, '%*', ''))), string.match(text, '%*([^,]+)')
end

-- Returns the rules by which other workers wait for stock, for the queues that this one does not serve.
local function others_wants(own)
  local wants = {}
  for _, text in ipairs(redis.call('HVALS', WANTS)) do
    local want = cjson.decode(text)
    for queue, rules in pairs(want.at + WANT_MS > now_ms() and want.queues or {}) do
      if not own[queue] then
        wants[queue] = wants[queue] or {}
        for need, rule in pairs(rules) do wants[queue][need] = rule end
      end
    end
  end
  return wants
end

local rules_held = memoize(function()
  local held = record(RULES_HELD)
  for id, at in pairs(held) do
    if math.abs(now_ms() - at) > HELD_MS then held[id] = nil end
  end
  return held
end)

-- Returns whether some worker has had this rule a moment ago.
local function is_held(id) return rules_held()[id] ~= nil end

local function note_held(id) rules_held()[id] = now_ms() end
