-- leave: a worker hands back all that it still holds, with no attempt spent.

remove_worker(call.worker)
wake_workers()
