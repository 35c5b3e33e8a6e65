-- store_plans: stores the forecasts of some batches, and which of them go ahead for their deadlines.

allow_oom()
for id, plan in pairs(call.plans) do
  local batch = batch_of(id)
  -- A plan for another deadline than the present one is out of date.
  if batch and not batch.ended_at and batch.deadline == (plan.deadline or nil) then
    batch.forecast = plan.forecast
    set_due(batch, plan.due or nil)
  end
end
