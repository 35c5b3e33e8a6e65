apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gateway}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # Above the sleep before the stop and drain_seconds together.
      terminationGracePeriodSeconds: 40
      containers:
        - name: gateway
          image: forebay-worker:0.1.0
          args: [forebay, gateway, --host=0.0.0.0]
          envFrom:
            # Gateways and workers share one stock, so they need the same servers and limits.
            - configMapRef: {name: worker}
            - secretRef: {name: gateway}
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: forebay, key: redis-password}}
            - name: FOREBAY_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: FOREBAY_SERVER_API_KEY
              valueFrom: {secretKeyRef: {name: forebay, key: server-api-key}}
            - {name: FOREBAY_GATEWAY__METRICS_PORT, value: "9100"}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9100}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            periodSeconds: 20
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          lifecycle:
            # The Service goes on sending requests for a moment.
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: 500m, memory: 384Mi}
            limits: {memory: 3Gi}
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
  name: gateway
spec:
  selector: {app.kubernetes.io/name: gateway}
  ports:
    - {name: http, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
