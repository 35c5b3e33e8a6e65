apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: redis
spec:
  secretTargetRef:
    - {parameter: password, name: forebay, key: redis-password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  # One always stays: it reports the demand on which the GPUs scale.
  minReplicaCount: 1
  maxReplicaCount: 16
  pollingInterval: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - name: waiting
      type: redis
      authenticationRef: {name: redis}
      metadata:
        address: redis.forebay.svc:6379
        # One entry for each waiting job of the queue "forebay".
        listName: "forebay\x06\x1610"
        listLength: "1000"
    - name: inbox
      type: redis
      authenticationRef: {name: redis}
      metadata:
        address: redis.forebay.svc:6379
        listName: forebay
        listLength: "1000"
    # Workers that keep the backlog at zero are busy, and are not to be scaled away.
    - name: cpu
      type: cpu
      metricType: Utilization
      metadata: {value: "140"}
