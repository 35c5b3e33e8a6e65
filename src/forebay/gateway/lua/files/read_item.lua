-- read_item: reads one of a tenant's items, or nil.
-- uses: records

return is_shown(call.id, call.tenant) and shown(call.id) or nil
