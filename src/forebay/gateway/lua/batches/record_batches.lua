-- record_batches: gives each batch of format 1 in `call.batches` its record, or brings that up to date.
-- uses: records

local ENDS = set_of({'completed', 'failed', 'expired', 'cancelled'})

allow_oom()
for id, terms in pairs(call.batches) do
  local item, flat, batch = {}, redis.call('HGETALL', item_key(id)), batch_of(id)
  for i = 1, #flat, 2 do item[flat[i]] = tonumber(flat[i + 1]) or flat[i + 1] end
  if item.status and not (batch and batch.ended_at) then
    if not batch then
      terms.created_at = 1000 * item.created_at
      batch = make_batch(id, terms)
      for kind, amount in pairs({requests = item.completed, input = item.input_tokens, output = item.output_tokens}) do
        count(report_key(id), 'use::' .. terms.model .. ':' .. kind, amount)
      end
      batch.expires, batch.feeder = 1, 'gateway'
      set_deadline(batch, 1000 * item.expires_at)
    end
    batch.total, batch.completed, batch.failed = item.total or 0, item.completed or 0, item.failed or 0
    if ENDS[item.status] then
      batch.stop, batch.keep_ms = item.status ~= 'completed' and item.status or nil, 1000 * item.lapses_at - now_ms()
      close_batch(batch)
      batch.ended_at = 1000 * item[item.status .. '_at']
    else
      offer(batch)
      if item.status == 'cancelling' then stop_batch(batch, 'cancelled') end
    end
    -- Format 1 kept the batches in line for a place.
    redis.call('ZREM', GATEWAY .. 'unstarted', id)
    redis.call('ZREM', list_key(batch.tenant, 'unstarted'), id)
    for _, counts in ipairs({'fed', 'in_line'}) do redis.call('HDEL', GATEWAY .. counts, batch.tenant) end
  end
end
