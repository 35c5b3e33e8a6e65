apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: model
spec:
  podSelector:
    matchLabels: {serving.kserve.io/inferenceservice: model}
  ingress:
    # Requests come through Knative's gateway and activator.
    - from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: [knative-serving, istio-system, kourier-system, monitoring]
