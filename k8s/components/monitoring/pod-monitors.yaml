apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  podMetricsEndpoints:
    - {port: http, interval: 15s}
