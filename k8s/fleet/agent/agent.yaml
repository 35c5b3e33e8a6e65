apiVersion: apps/v1
kind: Deployment
metadata: {name: agent, namespace: forebay-fleet}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agent}
    spec:
      serviceAccountName: agent
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: forebay-worker:0.1.0
          command: [forebay, fleet, agent, $(CLUSTER), --hub-kubeconfig=/hub/kubeconfig]
          env:
            - name: CLUSTER
              valueFrom: {secretKeyRef: {name: hub, key: cluster}}
          # Settings, such as FOREBAY_FLEET__IMAGE.
          envFrom:
            - configMapRef: {name: agent, optional: true}
          ports:
            - {name: scaling, containerPort: 9100}
          readinessProbe:
            tcpSocket: {port: scaling}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: hub, mountPath: /hub, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        - {name: hub, secret: {secretName: hub}}
---
apiVersion: v1
kind: Service
metadata: {name: agent, namespace: forebay-fleet}
spec:
  selector: {app.kubernetes.io/name: agent}
  ports:
    - {name: scaling, port: 9100}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: agent, namespace: forebay-fleet}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: agent}
  ingress:
    - ports: [{port: 9100}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: keda}
