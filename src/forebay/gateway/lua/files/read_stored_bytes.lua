-- read_stored_bytes: reads the size of all that a tenant stores.
-- uses: records

return counted(STORED, call.tenant)
