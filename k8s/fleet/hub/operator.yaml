apiVersion: apps/v1
kind: Deployment
metadata: {name: operator, namespace: forebay-fleet}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: operator}
    spec:
      serviceAccountName: operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: forebay-worker:0.1.0
          command: [forebay, fleet, operator, --host=0.0.0.0]
          # FOREBAY_REDIS_URL, and any other settings.
          envFrom:
            - secretRef: {name: operator}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: metrics, containerPort: 9100}
          readinessProbe:
            tcpSocket: {port: webhook}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
---
apiVersion: v1
kind: Service
metadata: {name: operator, namespace: forebay-fleet}
spec:
  selector: {app.kubernetes.io/name: operator}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# The metrics show every tenant's spend. The API server's address differs from one cluster to the next.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: operator, namespace: forebay-fleet}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: operator}
  ingress:
    - ports: [{port: 9443}]
    - ports: [{port: 9100}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
---
# While the operator is down, endpoints can be deleted, and not made or changed.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: forebay-requester}
webhooks:
  - name: requester.forebay.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service: {name: operator, namespace: forebay-fleet, path: /requester}
    rules:
      - apiGroups: [forebay.dev]
        apiVersions: [v1alpha1]
        resources: [inferenceendpoints]
        operations: [CREATE, UPDATE]
