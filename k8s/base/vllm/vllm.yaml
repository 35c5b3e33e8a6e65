apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  # The default would start a new pod first, and wait for ever for a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # The pause below, and then vLLM's 60 s for the requests in flight.
      terminationGracePeriodSeconds: 105
      containers:
        - name: vllm
          image: forebay-vllm:0.1.0
          args: [Qwen/Qwen2.5-1.5B-Instruct, --max-num-seqs=64]
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: forebay, key: server-api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: forebay, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          # Half an hour to download and load the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # Longer than DNS is cached, since a draining vLLM answers new requests with 500.
            preStop:
              sleep: {seconds: 35}
          resources:
            requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  # Headless, so that DNS lists each ready replica and the workers keep a breaker and a stock for each.
  clusterIP: None
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
