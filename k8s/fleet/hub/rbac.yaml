apiVersion: v1
kind: ServiceAccount
metadata: {name: operator, namespace: forebay-fleet}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: forebay-operator}
rules:
  - apiGroups: [forebay.dev]
    resources: [gpuclusters, gpupools, gputenantquotas, inferenceendpoints, modelcaches]
    verbs: [list, watch]
  - apiGroups: [forebay.dev]
    resources:
      - gpuclusters/status
      - gpupools/status
      - gputenantquotas/status
      - inferenceendpoints/status
      - modelcaches/status
    verbs: [patch]
  # For the finalizer that holds their deletion while endpoints use them.
  - {apiGroups: [forebay.dev], resources: [gpupools, gputenantquotas], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # To put its own certificate there.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [forebay-requester]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: forebay-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: forebay-operator}
subjects: [{kind: ServiceAccount, name: operator, namespace: forebay-fleet}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: operator, namespace: forebay-fleet}
rules:
  # RBAC cannot limit `create` to a name.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ledger], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [policies], verbs: [get]}
  # Its keys, and each cluster's orders.
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operator, namespace: forebay-fleet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: operator}
subjects: [{kind: ServiceAccount, name: operator, namespace: forebay-fleet}]
