# For a cluster with the Prometheus Operator. kube-prometheus-stack reads only the monitors whose label `release` is
# the name of its Helm release.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitors.yaml]
