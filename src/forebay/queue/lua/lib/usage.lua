-- The tokens that tenants have used: by day for reports, by month for budgets, and by the moment for rates.

local USAGE_SECONDS, MONTH_SECONDS, PACE_SECONDS, RATE_SECONDS = 400 * 86400, 32 * 86400, 3600, 3600
local PACE_STEP_MS = 10000

local this_months_key = memoize(function() return spent_key(string.sub(today(), 1, 7)) end)
local this_steps_key = memoize(function() return pace_key(math.floor(now_ms() / PACE_STEP_MS)) end)
local function spent_by(tenant) return counted(this_months_key(), tenant) end

-- Returns a tenant's leaky bucket, which holds `requests` and `tokens`. Each drains by its `most_` in a minute.
local function bucket_of(tenant)
  local bucket = record(rate_name(tenant), RATE_SECONDS)
  if bucket.at then
    for _, kind in ipairs({'requests', 'tokens'}) do
      bucket[kind] = math.max(bucket[kind] - math.max(now_ms() - bucket.at, 0) / 60000 * bucket['most_' .. kind], 0)
    end
    bucket.at = now_ms()
  end
  return bucket
end

local function has_rates(lane) return lane == 'critical' or lane == 'default' end

local function count_usage(key, whose, sums)
  count(key, whose .. ':requests', sums.requests)
  count(key, whose .. ':input', sums.input)
  count(key, whose .. ':cached', sums.cached)
  count(key, whose .. ':output', sums.output)
end

-- Counts the sums of the replies of one tenant, model and batch.
local function meter(sums)
  local day, month, step = usage_key(today()), this_months_key(), this_steps_key()
  count_usage(day, sums.tenant .. ':' .. sums.model, sums)
  count(month, sums.tenant, sums.charged)
  count(step, sums.tenant, sums.input + sums.output)
  count(step, '*', sums.input + sums.output)
  keep_counters(day, USAGE_SECONDS)
  keep_counters(month, MONTH_SECONDS)
  keep_counters(step, PACE_SECONDS)
  if batch_of(sums.batch) then count_usage(report_key(sums.batch), 'use:' .. today() .. ':' .. sums.model, sums) end
end

local unmetered = {}

local function meter_all()
  for _, sums in pairs(unmetered) do meter(sums) end
  unmetered = {}
end

-- Counts the tokens of one reply.
local function note_tokens(permit, use)
  local tenant, charged = permit.tenant, math.floor(charged_tokens(use.prompt, use.cached) + 0.5) + use.output
  local whose = tenant .. ':' .. use.model .. ':' .. (permit.batch or '')
  local sums = unmetered[whose]
  if not sums then
    sums = {tenant = tenant, model = use.model, batch = permit.batch, requests = 0, input = 0, cached = 0, output = 0,
      charged = 0}
    unmetered[whose] = sums
    finally(meter_all)
  end
  sums.requests, sums.input, sums.cached = sums.requests + 1, sums.input + use.prompt, sums.cached + use.cached
  sums.output, sums.charged = sums.output + use.output, sums.charged + charged
  if has_rates(permit.lane) then
    -- The gateway has put the estimate of the prompt in already.
    local bucket = bucket_of(tenant)
    if (bucket.most_tokens or 0) > 0 then
      bucket.tokens = math.max(bucket.tokens + charged - math.min(permit.tokens or 0, bucket.most_tokens), 0)
    end
  end
end
