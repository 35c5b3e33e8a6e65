# All is well for ten minutes, and then it is not.
rule_files: [fleet-alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'forebay_fleet_last_pass_timestamp_seconds', values: 0+60x10 600x50}
      - {series: 'forebay_fleet_cluster_up{cluster="east"}', values: 1x10 0x50}
      - {series: 'forebay_fleet_gpus{cluster="east",state="total"}', values: 8x61}
      - {series: 'forebay_fleet_gpus{cluster="east",state="healthy"}', values: 8x10 7x50}
      - {series: 'forebay_fleet_quota_gpus{tenant="search",pool="h100",tier="spot",state="limit"}', values: 8x61}
      - {series: 'forebay_fleet_quota_gpus{tenant="search",pool="h100",tier="spot",state="used"}', values: 7x10 8x50}
      - {series: 'forebay_fleet_budget_alert{tenant="search"}', values: 0x10 80x50}
      - {series: 'forebay_fleet_endpoint_replicas{inference_endpoint="search/qwen",state="needed"}', values: 2x61}
      - {series: 'forebay_fleet_endpoint_replicas{inference_endpoint="search/qwen",state="ready"}', values: 2x10 1x50}
      - {series: 'forebay_fleet_endpoint_first_token_target_seconds{inference_endpoint="search/qwen"}', values: 0.2x61}
      - {series: 'forebay_fleet_endpoint_first_token_seconds{inference_endpoint="search/qwen"}', values: 0.1x10 0.9x50}
      - {series: 'forebay_fleet_policy_valid', values: 1x10 0x50}
      - {series: 'forebay_fleet_billing_oldest_age_seconds', values: 0+100x61}
    alert_rule_test:
      - {alertname: FleetOperatorDown, eval_time: 10m}
      - alertname: FleetOperatorDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The operator makes no pass. Endpoints keep serving, and none is placed or moved."}
      - {alertname: FleetClusterLost, eval_time: 10m}
      - alertname: FleetClusterLost
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: east}
            exp_annotations: {summary: "The agent of east is silent."}
      - {alertname: FleetGpuFailure, eval_time: 10m}
      - alertname: FleetGpuFailure
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east}
            exp_annotations: {summary: "east has unhealthy GPUs."}
      - {alertname: FleetQuotaExhausted, eval_time: 10m}
      - alertname: FleetQuotaExhausted
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: search, pool: h100, tier: spot}
            exp_annotations: {summary: "search uses all its spot GPUs in h100."}
      - {alertname: FleetBudgetThreshold, eval_time: 10m}
      - alertname: FleetBudgetThreshold
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: search}
            exp_annotations: {summary: "search has passed 80% of its budget."}
      - {alertname: FleetEndpointShort, eval_time: 10m}
      - alertname: FleetEndpointShort
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, inference_endpoint: search/qwen}
            exp_annotations: {summary: "search/qwen has fewer ready replicas than it needs."}
      - {alertname: FleetEndpointSlow, eval_time: 10m}
      - alertname: FleetEndpointSlow
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, inference_endpoint: search/qwen}
            exp_annotations: {summary: "search/qwen misses its target for the first token."}
      - {alertname: FleetPolicyInvalid, eval_time: 10m}
      - alertname: FleetPolicyInvalid
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The Cedar policies cannot be used, so no new endpoint is admitted."}
      - {alertname: FleetBillingStalled, eval_time: 10m}
      - alertname: FleetBillingStalled
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The billing webhook has taken nothing for an hour. Nothing is lost."}
