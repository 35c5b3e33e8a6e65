# Values for prometheus-adapter's Helm chart. Every worker reports the same figures, so they are taken by max.
# The Prometheus Operator makes this Service, whatever its release is called.
prometheus: {url: http://prometheus-operated.monitoring.svc, port: 9090}
rules:
  external:
    - seriesQuery: forebay_demand
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
    - seriesQuery: forebay_queue_depth
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: sum(max by (queue) (<<.Series>>{<<.LabelMatchers>>}))
