apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: model
spec:
  podSelector:
    matchLabels: {serving.kserve.io/inferenceservice: model}
  policyTypes: [Ingress, Egress]
  # vLLM fetches the media that a request names. It may reach the internet, and nothing private but what is listed.
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: 80}, {port: 443}]
      to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
    # Spans.
    - ports: [{port: 4317}, {port: 4318}]
      to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
    # Istio's control plane, for a pod with its sidecar.
    - ports: [{port: 15012}]
      to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: istio-system}
  ingress:
    # Requests come through Knative's gateway and activator.
    - from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: [knative-serving, istio-system, kourier-system, monitoring]
