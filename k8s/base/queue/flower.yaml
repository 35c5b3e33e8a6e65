apiVersion: apps/v1
kind: Deployment
metadata:
  name: flower
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: flower}
  template:
    metadata:
      labels: {app.kubernetes.io/name: flower}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flower
          image: forebay-worker:0.1.0
          args: [celery, -A, workers.flower, flower, --address=0.0.0.0, --purge-offline-workers=600]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: forebay, key: redis-password}}
            - name: FOREBAY_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: FLOWER_BASIC_AUTH
              valueFrom: {secretKeyRef: {name: forebay, key: flower-login}}
          ports:
            - {name: http, containerPort: 5555}
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: flower
spec:
  selector: {app.kubernetes.io/name: flower}
  ports:
    - {name: http, port: 5555}
