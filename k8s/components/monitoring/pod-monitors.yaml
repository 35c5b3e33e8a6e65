apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: worker
  labels: {release: kube-prometheus-stack}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gateway
  labels: {release: kube-prometheus-stack}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
  labels: {release: kube-prometheus-stack}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  podMetricsEndpoints:
    - {port: http, interval: 15s}
---
# Straight at the pod, under Knative's name for its port, so that a scrape does not keep it awake.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kserve
  labels: {release: kube-prometheus-stack}
spec:
  selector:
    matchLabels: {serving.kserve.io/inferenceservice: model}
  podMetricsEndpoints:
    - {port: user-port, interval: 15s}
