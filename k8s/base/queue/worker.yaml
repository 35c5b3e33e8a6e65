apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # No replicas here, so that applying this again does not undo a scaler's work.
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: worker}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # Above drain_seconds.
      terminationGracePeriodSeconds: 35
      containers:
        - name: worker
          image: forebay-worker:0.1.0
          envFrom:
            - configMapRef: {name: worker}
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: forebay, key: redis-password}}
            - name: FOREBAY_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: FOREBAY_SERVER_API_KEY
              valueFrom: {secretKeyRef: {name: forebay, key: server-api-key}}
          ports:
            - {name: metrics, containerPort: 9100}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 20
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: worker
spec:
  # A worker that waits for its first server is not ready, and still has to report the demand that starts one.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: worker}
  ports:
    - {name: metrics, port: 9100}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 50%
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
