# vLLM's key does not guard all its routes (/invocations is open), so the network has to.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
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
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [worker, gateway]}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
