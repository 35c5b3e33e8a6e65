-- The settings that hold over all workers and producers, and what a job's size comes to under them.

local policy = memoize(function()
  return cjson.decode(flags().policy or
    '{"sizer": "tokens", "prompt_cost": 1, "output_cost": 1, "shares": {}, "guarded": 0, "capacity": {}, "lanes": {}}')
end)

local terms_read, NO_TERMS = {}, {weight = 1}

local function read_terms(tenants)
  local unread = {}
  for _, tenant in ipairs(tenants) do unread[#unread + 1] = not terms_read[tenant] and tenant or nil end
  local weights = policy().is_unweighted and {} or call_for_all('HMGET', WEIGHTS, unread)
  for i, text in ipairs(call_for_all('HMGET', TENANTS, unread)) do
    local terms = text and cjson.decode(text) or weights[i] and {} or NO_TERMS
    terms.weight = terms.weight or tonumber(weights[i] or 1)
    terms_read[unread[i]] = terms
  end
end

-- Returns a tenant's `weight`, and where they are set its `max_in_flight` and `max_backlog`.
local function terms_of(tenant)
  if not terms_read[tenant] then read_terms({tenant}) end
  return terms_read[tenant]
end

-- Returns what a prompt's tokens count for, when some of them came from the server's cache.
local function charged_tokens(prompt, cached) return prompt - cached * (1 - (policy().cached_share or 1)) end

local FIRST_GUESS_OF_OUTPUT = 16
-- Most of what a short prompt has beyond its estimate is the chat template, which does not grow with a long one.
local SCALED_UP_TO = 4

-- Returns what a request takes of a server's stock, and what its tenant is charged. `size` is as in a job's record.
-- `seen` has the means of earlier replies: the prompts' `guessed`, `used` and `cached` tokens, and the `output`, for
-- which `usual_output` stands in.
local function estimate(size, seen, usual_output)
  local terms = policy()
  if not size or terms.sizer == 'requests' then return 1, 1 end
  if terms.sizer ~= 'tokens' then
    local units = math.max(terms.sizer == 'bytes' and size[2] or size[4] or size[1], 1)
    return units, units
  end
  local prompt = size[1]
  if seen.guessed then
    prompt = prompt + (seen.used / seen.guessed - 1) * math.min(prompt, SCALED_UP_TO * seen.guessed)
  end
  local output = math.min(seen.output or usual_output or FIRST_GUESS_OF_OUTPUT, size[3])
  local charged = seen.cached and charged_tokens(prompt, prompt * math.min(seen.cached / math.max(seen.used, 1), 1))
  local cost = (charged or prompt) * terms.prompt_cost + output * terms.output_cost
  return math.ceil(prompt + output), math.max(cost, 0.001)
end
