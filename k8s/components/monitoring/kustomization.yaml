# For a cluster with the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitors.yaml]
