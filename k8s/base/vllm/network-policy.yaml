# vLLM's key does not guard all its routes (/invocations is open), so the network has to.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [worker, gateway]}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
