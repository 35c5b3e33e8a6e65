apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  # One always stays: it reports the figures on which both scalers act.
  minReplicaCount: 1
  maxReplicaCount: 16
  pollingInterval: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    # The jobs that wait, those of plain Celery producers included.
    - name: backlog
      type: metrics-api
      metadata:
        url: http://worker.forebay.svc:9100/demand
        valueLocation: depth
        targetValue: "1000"
    # Workers that keep the backlog at zero are busy, and are not to be scaled away.
    - name: cpu
      type: cpu
      metricType: Utilization
      metadata: {value: "140"}
