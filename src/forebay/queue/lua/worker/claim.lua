-- claim: leases jobs and grants permits. Returns nil when the worker has to join again.
-- uses: claiming

allow_oom()
return take_step() and claim(0)
