# For a Prometheus that scrapes the fleet's operator.
groups:
  - name: forebay-fleet
    rules:
      - alert: FleetOperatorDown
        expr: absent(forebay_fleet_last_pass_timestamp_seconds) or time() - max(forebay_fleet_last_pass_timestamp_seconds) > 120
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "The operator makes no pass. Endpoints keep serving, and none is placed or moved."}

      - alert: FleetClusterLost
        expr: forebay_fleet_cluster_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The agent of {{ $labels.cluster }} is silent."}

      - alert: FleetGpuFailure
        expr: forebay_fleet_gpus{state="total"} > ignoring (state) forebay_fleet_gpus{state="healthy"}
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.cluster }} has unhealthy GPUs."}

      - alert: FleetQuotaExhausted
        expr: forebay_fleet_quota_gpus{state="used",tier!="reserved"} >= ignoring (state) forebay_fleet_quota_gpus{state="limit"}
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.tenant }} uses all its {{ $labels.tier }} GPUs in {{ $labels.pool }}."}

      - alert: FleetBudgetThreshold
        expr: forebay_fleet_budget_alert > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.tenant }} has passed {{ $value }}% of its budget."}

      # A model can take half an hour to download and load.
      - alert: FleetEndpointShort
        expr: forebay_fleet_endpoint_replicas{state="ready"} < ignoring (state) forebay_fleet_endpoint_replicas{state="needed"}
        for: 30m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.inference_endpoint }} has fewer ready replicas than it needs."}

      - alert: FleetEndpointSlow
        expr: avg_over_time(forebay_fleet_endpoint_first_token_seconds[5m]) > forebay_fleet_endpoint_first_token_target_seconds
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.inference_endpoint }} misses its target for the first token."}

      - alert: FleetPolicyInvalid
        expr: forebay_fleet_policy_valid == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The Cedar policies cannot be used, so no new endpoint is admitted."}

      - alert: FleetBillingStalled
        expr: forebay_fleet_billing_oldest_age_seconds > 3600
        labels: {severity: warning}
        annotations: {summary: "The billing webhook has taken nothing for an hour. Nothing is lost."}
