apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: model
  labels:
    networking.kserve.io/visibility: cluster-local
    # Left out of the first apply, or its pod would hold GPUs while the model is still downloading.
    forebay.dev/needs-model: "true"
  annotations:
    autoscaling.knative.dev/scale-down-delay: 15m
    serving.knative.dev/progress-deadline: 30m
spec:
  predictor:
    minReplicas: 0
    maxReplicas: 2
    scaleMetric: concurrency
    scaleTarget: 64
    timeout: 600
    nodeSelector: {nvidia.com/gpu.present: "true"}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    model:
      modelFormat: {name: vllm}
      runtime: forebay-vllm
      storageUri: pvc://model-store/Qwen/Qwen2.5-1.5B-Instruct
      args: [--served-model-name=Qwen/Qwen2.5-1.5B-Instruct, --max-num-seqs=64]
      resources:
        requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
        limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
