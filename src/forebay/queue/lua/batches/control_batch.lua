-- control_batch: pauses, resumes or cancels a batch, or sets its lane or deadline. Returns 'done', or why not.
--
-- `call.by` is 'operator' or 'tenant'.

local LONGEST_WINDOW_MS = 30 * 86400000

allow_oom()
local batch = batch_of(call.id)
if not batch then return 'unknown' end
if batch.ended_at then return 'ended' end
if batch.stop and call.action ~= 'cancel' then return 'stopping' end

if call.action == 'cancel' then
  stop_batch(batch, 'cancelled')
elseif call.action == 'pause' then
  batch.paused = batch.paused == 'operator' and 'operator' or call.by
elseif call.action == 'resume' then
  if batch.paused == 'operator' and call.by ~= 'operator' then return 'operators' end
  batch.paused = nil
else
  local is_too_far = call.deadline == false or (call.deadline or 0) > LONGEST_WINDOW_MS
  if is_too_far and batch.expires then return 'needs_deadline' end
  if call.lane and batch.moved_by == 'operator' and call.by ~= 'operator' then return 'operators' end
  if call.lane then
    batch.moved_by = call.by
    set_lane(batch, call.lane)
  end
  if call.deadline ~= nil then set_deadline(batch, call.deadline and now_ms() + call.deadline or nil) end
end
review_hold(batch)
wake_workers()
return 'done'
