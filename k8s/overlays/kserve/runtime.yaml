apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: forebay-vllm
spec:
  supportedModelFormats:
    - {name: vllm, version: "1"}
  containers:
    - name: kserve-container
      image: forebay-vllm:0.1.0
      # KServe mounts the model at /mnt/models itself, and appends the InferenceService's own args.
      args: [/mnt/models, --port=8080]
      env:
        - name: VLLM_API_KEY
          valueFrom: {secretKeyRef: {name: forebay, key: server-api-key}}
      ports:
        - {containerPort: 8080, protocol: TCP}
      startupProbe:
        httpGet: {path: /health, port: 8080}
        timeoutSeconds: 5
        periodSeconds: 10
        failureThreshold: 180
      livenessProbe:
        httpGet: {path: /health, port: 8080}
        timeoutSeconds: 5
        periodSeconds: 10
      readinessProbe:
        httpGet: {path: /health, port: 8080}
        timeoutSeconds: 5
        periodSeconds: 5
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 8Gi}
