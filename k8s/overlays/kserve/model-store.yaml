apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-store
spec:
  # The Job writes to it, and replicas on other nodes read it.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: download-model
spec:
  # A Job cannot be changed, so it has to be gone before another model is applied.
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: download
          image: forebay-vllm:0.1.0
          command: [hf, download, $(MODEL), --local-dir, /models/$(MODEL)]
          env:
            - {name: MODEL, value: Qwen/Qwen2.5-1.5B-Instruct}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: forebay, key: hf-token, optional: true}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: model-store}
