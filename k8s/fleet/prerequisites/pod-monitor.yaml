# For a hub that has the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: operator
  namespace: forebay-fleet
  # kube-prometheus-stack reads only the monitors that have the name of its Helm release.
  labels: {release: kube-prometheus-stack}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: operator}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
