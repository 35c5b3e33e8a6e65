apiVersion: v1
kind: ServiceAccount
metadata: {name: agent, namespace: forebay-fleet}
---
# RBAC cannot go by labels or by the start of a name, so limits.yaml narrows every write here.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: forebay-agent}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, patch]}
  - {apiGroups: [""], resources: [services, persistentvolumeclaims], verbs: [list, create, patch, delete]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, create, patch, delete]}
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, create, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, create, patch, delete]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [httproutes], verbs: [list, create, patch, delete]}
  - {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [list, create, patch, delete]}
  - apiGroups: [kueue.x-k8s.io]
    resources: [resourceflavors, cohorts, clusterqueues, localqueues, workloadpriorityclasses]
    verbs: [list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: forebay-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: forebay-agent}
subjects: [{kind: ServiceAccount, name: agent, namespace: forebay-fleet}]
