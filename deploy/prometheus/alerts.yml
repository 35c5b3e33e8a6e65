# Every worker reports the same figures for the queue, so those are taken by max.
groups:
  - name: forebay
    rules:
      - alert: ForebayNoWorker
        expr: absent(forebay_redis_up)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No worker is reporting. Jobs are accepted and wait in Redis."}

      - alert: ForebayRedisUnreachable
        expr: max(forebay_redis_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker can reach Redis. New jobs are probably refused."}

      # Idle GPUs may be scaled to zero, and a model takes minutes to load.
      - alert: ForebayNoServerForDemand
        expr: max(forebay_demand) > 0 and max(forebay_servers_ready) == 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "Jobs are waiting and no inference server is ready."}

      # A breaker is half open only for the moment of a probe, so anything but closed counts.
      - alert: ForebayBreakerOpen
        expr: min by (server) (circuit_breaker_state) > 0 and on () max(forebay_demand) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Every worker finds {{ $labels.server }} unhealthy."}

      - alert: ForebayBacklogStalled
        expr: max(forebay_queue_oldest_age_seconds) > 900 and sum(rate(forebay_jobs_total[15m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Jobs are waiting and none has ended for 15 minutes."}

      # The wait lets a forecast settle after a change of pace.
      - alert: ForebayBatchLate
        expr: max(forebay_batches_late) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A batch has missed its deadline, or will. `forebay batch list` names it."}

      - alert: ForebayJobsFailing
        expr: sum(rate(forebay_jobs_total{outcome="failure"}[10m])) / sum(rate(forebay_jobs_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More than 5% of jobs fail."}

      - alert: ForebayGatewayFailing
        expr: sum(rate(forebay_gateway_requests_total{route=~"/v[12]/.*|/score|/classify|/pooling", status=~"5.."}[10m])) / sum(rate(forebay_gateway_requests_total{route=~"/v[12]/.*|/score|/classify|/pooling"}[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More than 5% of the gateway's replies are 5xx."}

      - alert: ForebayCriticalJobsWaiting
        expr: histogram_quantile(0.95, sum by (le, target_model) (rate(forebay_queue_wait_seconds_bucket{lane="critical"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Critical jobs wait for {{ $labels.target_model }}. Raise admission.headroom, or add servers."}

      - alert: ForebayRefusingJobs
        expr: max by (lane) (rate(forebay_refusals_total{lane!="sheddable"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The queue has no room for new jobs in the lane {{ $labels.lane }}."}

      - alert: ForebayEvictingJobs
        expr: max by (reason) (rate(forebay_evictions_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations: {summary: "Jobs keep leaving the queue without a run, for the reason {{ $labels.reason }}."}

      - alert: VllmFailingRequests
        expr: sum by (instance) (rate(vllm:request_failure_total{status!~"4.."}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} fails requests for reasons of its own."}

      - alert: VllmQueueingInside
        expr: max by (instance) (vllm:num_requests_waiting) > 8
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests wait inside {{ $labels.instance }}, where an urgent one cannot overtake. Look for other callers, or set admission.max_requests."}

      - alert: VllmCacheFull
        expr: max by (instance) (vllm:kv_cache_usage_perc) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The KV cache of {{ $labels.instance }} is full, so it preempts requests."}
