-- leave: a worker hands back all that it still holds, with no attempt spent and no death counted.
-- uses: accounts usage stock workers

allow_oom()
remove_worker(call.worker)
wake_workers()
