-- find_retries: reads for each job the latest one that runs its dead letter again, or else its own id.

local latest = {}
for i, id in ipairs(call.ids) do
  repeat
    latest[i], id = id, redis.call('GET', retry_key(id))
  until not id
end
return latest
