-- cancel_batches: cancels all of a tenant's batches, or those in `call.queue`, and lets their running jobs finish.
-- Returns how many batches that was, and their rows that will not run.

allow_oom()
local batches, rows = 0, 0
for _, batch in ipairs(open_batches_of(call.tenant)) do
  local queue = string.match(batch.label or 'forebay:', '^[^:]*')
  if not batch.stop and queue == (call.queue or queue) then
    batches, rows = batches + 1, rows + unsent_rows(batch) + batch.queued + batch.delayed
    stop_batch(batch, 'cancelled', true)
  end
end
return {batches, rows}
