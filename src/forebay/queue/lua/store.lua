-- store: writes a result from outside any lease, such as a revocation.

store_result(call.id, ARGV[call.payload], call.ttl)
