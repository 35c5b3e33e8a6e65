# For a RoleBinding in each of a tenant's namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: forebay-tenant}
rules:
  - apiGroups: [forebay.dev]
    resources: [inferenceendpoints]
    verbs: [get, list, watch, create, update, patch, delete]
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
---
# For the platform team, who see every tenant's endpoints and logs, and no key.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: forebay-platform}
rules:
  - apiGroups: [forebay.dev]
    resources: [gpuclusters, gpupools, gputenantquotas, inferenceendpoints, modelcaches]
    verbs: [get, list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: forebay-platform}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: forebay-platform}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "forebay:platform"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: platform, namespace: forebay-fleet}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ledger], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [policies], verbs: [get, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: platform, namespace: forebay-fleet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: platform}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "forebay:platform"}]
