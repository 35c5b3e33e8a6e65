-- Counting the stock again from the permits and leases themselves, if a failed script has left it wrong.

local function sum_of(section)
  local sum = 0
  for _, value in pairs((counts_in(section))) do sum = sum + value end
  return sum
end

local function is_miscounted(workers)
  local permits = 0
  for _, worker in ipairs(workers) do permits = permits + redis.call('HLEN', permits_key(worker)) end
  return permits ~= sum_of(STOCK_LANES) or permits ~= sum_of(STOCK) - sum_of(STOCK_EXTRA)
end

-- Counts the stock again, and returns whether it was wrong. Call it before anything else in the script counts.
local function recount_stock()
  local workers = redis.call('ZRANGE', WORKERS, 0, -1)
  local was_wrong = is_miscounted(workers)
  if redis.call('DEL', IN_DOUBT) == 0 and not was_wrong then return false end
  for field in pairs((counts_in(IN_FLIGHT))) do unpark(string.match(field, ':(.*)')) end
  for _, section in ipairs({STOCK, STOCK_EXTRA, STOCK_SIZES, STOCK_PLAIN, STOCK_LANES, IN_FLIGHT}) do
    for field in pairs((counts_in(section))) do redis.call('HDEL', COUNTS, section .. field) end
  end
  redis.call('DEL', WATCHED, HELD_PREFIXES)
  for _, worker in ipairs(workers) do
    for _, permit in ipairs(redis.call('HVALS', permits_key(worker))) do count_permit(cmsgpack.unpack(permit), 1) end
    for _, id in ipairs(redis.call('HKEYS', leases_key(worker))) do
      local job = job_of(id)
      if job and is_capped_task(job.need) then count(IN_FLIGHT, 'tasks:' .. job.tenant, 1) end
    end
  end
  has_free_stock = true
  return was_wrong
end
