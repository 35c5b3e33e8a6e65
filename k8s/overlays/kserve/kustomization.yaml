# KServe, in its Knative mode, runs the GPU server and scales it to zero.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forebay
resources: [../../base/queue, runtime.yaml, inference-service.yaml, model-store.yaml, network-policy.yaml]
configMapGenerator:
  - name: worker
    behavior: merge
    literals:
      - FOREBAY_PROBE_ON_DEMAND=true
      - FOREBAY_SERVERS=http://model-predictor.forebay.svc.cluster.local
      # All replicas are behind this one address: 64 for each of maxReplicas.
      - FOREBAY_ADMISSION__MAX_REQUESTS=128
      # Knative adds a replica only when it gets more requests than the present ones run.
      - FOREBAY_ADMISSION__FIND_LIMIT=false
      # The request that wakes the server is held until the model has loaded.
      - FOREBAY_REQUEST_TIMEOUT_SECONDS=600
patches:
  # Knative adds a container of its own, whose security context depends on the cluster's settings.
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: forebay
        labels: {pod-security.kubernetes.io/enforce: baseline}
