# Two clusters, a pool over both, and one tenant.
apiVersion: forebay.dev/v1alpha1
kind: GPUCluster
metadata:
  name: east
  labels: {forebay.dev/gpu-type: h100}
spec: {region: us-east}
---
apiVersion: forebay.dev/v1alpha1
kind: GPUCluster
metadata:
  name: west
  labels: {forebay.dev/gpu-type: h100}
spec: {region: us-west, costFactor: 0.8}
---
apiVersion: forebay.dev/v1alpha1
kind: GPUPool
metadata: {name: h100}
spec:
  clusterSelector:
    matchLabels: {forebay.dev/gpu-type: h100}
  hardware: {gpuModel: H100-SXM-80GB}
  tiers:
    - {name: reserved, pricePerGPUHour: "3.20"}
    - {name: on-demand, pricePerGPUHour: "4.80"}
    - {name: spot, pricePerGPUHour: "1.20"}
---
apiVersion: forebay.dev/v1alpha1
kind: GPUTenantQuota
metadata: {name: search}
spec:
  tenant: search
  namespaces: [search]
  pools:
    - poolRef: h100
      reserved: {gpus: 8}
      onDemand: {maxGPUs: 8}
      spot: {maxGPUs: 16}
  budget: {maxMonthlySpend: "50000.00"}
---
apiVersion: v1
kind: Namespace
metadata: {name: search}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: forebay-tenant, namespace: search}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: forebay-tenant}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "forebay:tenant:search"}]
