-- store: writes a result from outside its job's lease.

go_on_when_full()
store_result(call.id, ARGV[call.payload])
