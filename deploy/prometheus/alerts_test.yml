# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the last worker goes
    interval: 1m
    input_series:
      - {series: 'forebay_redis_up', values: 1x10 stale}
    alert_rule_test:
      - {alertname: ForebayNoWorker, eval_time: 10m, exp_alerts: []}
      - alertname: ForebayNoWorker
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No worker is reporting. Jobs are accepted and wait in Redis."}

  - name: one worker loses Redis, and then all do
    interval: 1m
    input_series:
      - {series: 'forebay_redis_up{instance="a"}', values: 0x20}
      - {series: 'forebay_redis_up{instance="b"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: ForebayRedisUnreachable, eval_time: 10m, exp_alerts: []}
      - alertname: ForebayRedisUnreachable
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No worker can reach Redis. New jobs are probably refused."}

  - name: GPUs at zero matter only once there is demand, and time to load
    interval: 1m
    input_series:
      - {series: 'forebay_demand', values: 0x30 5x30}
      - {series: 'forebay_servers_ready', values: 0x61}
    alert_rule_test:
      - {alertname: ForebayNoServerForDemand, eval_time: 30m, exp_alerts: []}
      - {alertname: ForebayNoServerForDemand, eval_time: 40m, exp_alerts: []}
      - alertname: ForebayNoServerForDemand
        eval_time: 47m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Jobs are waiting and no inference server is ready."}

  - name: probes do not reset a breaker's alert
    interval: 1m
    input_series:
      - {series: 'circuit_breaker_state{server="gpu-1"}', values: 2 2 1 2 2 1 2 2}
      - {series: 'circuit_breaker_state{server="gpu-2"}', values: 0x7}
      - {series: 'forebay_demand', values: 1x7}
    alert_rule_test:
      - {alertname: ForebayBreakerOpen, eval_time: 4m, exp_alerts: []}
      - alertname: ForebayBreakerOpen
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, server: gpu-1}
            exp_annotations: {summary: "Every worker finds gpu-1 unhealthy."}

  - name: an old backlog is fine while it moves
    interval: 1m
    input_series:
      - {series: 'forebay_queue_oldest_age_seconds', values: 1000+60x60}
      - {series: 'forebay_jobs_total{outcome="success"}', values: 0+10x30 300x30}
    alert_rule_test:
      - {alertname: ForebayBacklogStalled, eval_time: 30m, exp_alerts: []}
      - alertname: ForebayBacklogStalled
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Jobs are waiting and none has ended for 15 minutes."}

  - name: failures rise from 1% to 20%
    interval: 1m
    input_series:
      - {series: 'forebay_jobs_total{outcome="success"}', values: 0+100x60}
      - {series: 'forebay_jobs_total{outcome="failure"}', values: 0+1x30 55+25x29}
    alert_rule_test:
      - {alertname: ForebayJobsFailing, eval_time: 30m, exp_alerts: []}
      - alertname: ForebayJobsFailing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "More than 5% of jobs fail."}

  - name: bad requests are not the server's fault
    interval: 1m
    input_series:
      - {series: 'vllm:request_failure_total{instance="a", status="400"}', values: 0+60x20}
      - {series: 'vllm:request_failure_total{instance="b", status="500"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: VllmFailingRequests, eval_time: 5m, exp_alerts: []}
      - alertname: VllmFailingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "b fails requests for reasons of its own."}

  - name: one server is given too much
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_waiting{instance="a"}', values: 2x12}
      - {series: 'vllm:num_requests_waiting{instance="b"}', values: 40x12}
      - {series: 'vllm:kv_cache_usage_perc{instance="a"}', values: 0.6x12}
      - {series: 'vllm:kv_cache_usage_perc{instance="b"}', values: 0.99x12}
    alert_rule_test:
      - {alertname: VllmQueueingInside, eval_time: 5m, exp_alerts: []}
      - alertname: VllmQueueingInside
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "Requests wait inside b, where an urgent one cannot overtake. Look for other callers, or set admission.max_requests."}
      - alertname: VllmCacheFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "The KV cache of b is full, so it preempts requests."}

  - name: a wait matters only in the critical lane
    interval: 1m
    input_series:
      - {series: 'forebay_queue_wait_seconds_bucket{lane="critical",target_model="quick",le="1"}', values: 0+10x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="critical",target_model="quick",le="10"}', values: 0+10x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="critical",target_model="quick",le="+Inf"}', values: 0+10x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="batch",target_model="quick",le="1"}', values: 0x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="batch",target_model="quick",le="10"}', values: 0+10x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="batch",target_model="quick",le="+Inf"}', values: 0+10x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="critical",target_model="slow",le="1"}', values: 0+5x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="critical",target_model="slow",le="10"}', values: 0+10x15}
      - {series: 'forebay_queue_wait_seconds_bucket{lane="critical",target_model="slow",le="+Inf"}', values: 0+10x15}
    alert_rule_test:
      - alertname: ForebayCriticalJobsWaiting
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, target_model: slow}
            exp_annotations: {summary: "Critical jobs wait for slow. Raise admission.headroom, or add servers."}

  - name: the queue stays full
    interval: 1m
    input_series:
      - {series: 'forebay_refusals_total{lane="default"}', values: 0+3x40}
      - {series: 'forebay_refusals_total{lane="batch"}', values: 7x40}
      - {series: 'forebay_refusals_total{lane="sheddable"}', values: 0+50x40}
      - {series: 'forebay_evictions_total{reason="jobs"}', values: 0+3x40}
      - {series: 'forebay_evictions_total{reason="expired"}', values: 0x5 1x35}
    alert_rule_test:
      - alertname: ForebayRefusingJobs
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, lane: default}
            exp_annotations: {summary: "The queue has no room for new jobs in the lane default."}
      - {alertname: ForebayEvictingJobs, eval_time: 14m, exp_alerts: []}
      - alertname: ForebayEvictingJobs
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: info, reason: jobs}
            exp_annotations: {summary: "Jobs keep leaving the queue without a run, for the reason jobs."}

  - name: the gateway begins to fail, and its probes do not hide it
    interval: 1m
    input_series:
      - {series: 'forebay_gateway_requests_total{route="/readyz", status="200"}', values: 0+900x40}
      - {series: 'forebay_gateway_requests_total{route="/v1/files", status="404"}', values: 0+10x40}
      - {series: 'forebay_gateway_requests_total{route="/classify", status="503"}', values: 0x15 0+5x25}
    alert_rule_test:
      - {alertname: ForebayGatewayFailing, eval_time: 15m, exp_alerts: []}
      - alertname: ForebayGatewayFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "More than 5% of the gateway's replies are 5xx."}

  - name: a batch falls behind its deadline
    interval: 1m
    input_series:
      - {series: 'forebay_batches_late', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: ForebayBatchLate, eval_time: 10m, exp_alerts: []}
      - alertname: ForebayBatchLate
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A batch has missed its deadline, or will. `forebay batch list` names it."}
