apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1
  maxReplicaCount: 4
  pollingInterval: 10
  cooldownPeriod: 900
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A replica takes minutes to load, so it is not given up in a lull.
        scaleDown: {stabilizationWindowSeconds: 900}
  triggers:
    # vLLM's own queue would show nothing, because the backlog is held in Redis.
    - name: demand
      type: metrics-api
      metadata:
        url: http://worker.forebay.svc:9100/demand
        valueLocation: demand
        # For each replica: what it runs at once, and three rounds in waiting.
        targetValue: "256"
