# For Kueue's chart at 0.19.2, in the namespace kueue-system.
managerConfig:
  controllerManagerConfigYaml: |-
    apiVersion: config.kueue.x-k8s.io/v1beta2
    kind: Configuration
    health: {healthProbeBindAddress: ":8081"}
    metrics: {bindAddress: ":8443"}
    webhook: {port: 9443}
    leaderElection: {leaderElect: true, resourceName: c1f6bfd2.kueue.x-k8s.io}
    # A pod that Kueue gives up on loses what it has downloaded.
    waitForPodsReady: {timeout: 60m}
    integrations:
      frameworks: [pod, deployment]
    # So that an outage of Kueue's webhook stops no pod outside the tenants' namespaces.
    managedJobsNamespaceSelector:
      matchExpressions:
        - {key: forebay.dev/tenant, operator: Exists}
