-- authenticate: reads who has a key. `call.tenant` is set if the settings say, and else `call.digest` is looked up.
-- Returns the tenant or false, whether any key was ever made, the tenant's stored terms, and the tokens that it has
-- used this month.
-- uses: usage

local tenant, has_keys = call.tenant, redis.call('EXISTS', API_KEYS)
local made = not tenant and redis.call('HGET', API_KEYS, call.digest)
if made and not cjson.decode(made).revoked then
  tenant = string.gsub(cjson.decode(made).tenant, '[^0-9A-Za-z_.~-]', function(byte)
    return string.format('%%%02X', string.byte(byte))
  end)
end
tenant = tenant or has_keys == 0 and call.keyless_tenant
if not tenant then return {false, has_keys, '{}', 0} end
return {tenant, has_keys, redis.call('HGET', TENANTS, tenant) or '{}', spent_by(tenant)}
