-- store_result: writes a result from outside its job's lease.

allow_oom()
store_result(call.id, ARGV[call.payload])
