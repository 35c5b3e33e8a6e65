apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 1
  maxReplicas: 16
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
  metrics:
    - type: External
      external:
        metric: {name: forebay_queue_depth}
        target: {type: AverageValue, averageValue: "1000"}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 140}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vllm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: vllm}
  minReplicas: 1
  maxReplicas: 4
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900}
  metrics:
    - type: External
      external:
        metric: {name: forebay_demand}
        target: {type: AverageValue, averageValue: "256"}
