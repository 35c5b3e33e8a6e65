-- adopt_rows: makes the jobs that a gateway of format 1 has sent for some rows a part of their batch.
-- Returns nil to one who is not the owner.
-- uses: records

allow_oom()
if not is_owner() then return nil end
for _, row in ipairs(call.rows) do adopt_row(batch_of(call.id), string.format('%s-%d', call.id, row)) end
return 1
