-- read_levels: reads what waits and what is out by lane and need, the refusals and evictions, and some servers' marks.
-- uses: accounts usage stock server_choice

local servers = {}
for i, name in ipairs(call.servers) do
  local server = marks_of(name)
  local function finite(mark) return server[mark] < math.huge and server[mark] end
  servers[i] = {counted(STOCK, name), counted(STOCK_SIZES, name), finite('limit'), finite('upper'),
    finite('size_limit'), tostring(server.state.rate or 0)}
end
return {redis.call('HGETALL', DEPTHS), redis.call('HGETALL', STOCK_LANES), redis.call('HGETALL', EVENTS), servers}
