apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: model
spec:
  predictor:
    maxReplicas: 1
    scaleTarget: 16
    model:
      storageUri: pvc://model-store/OpenGVLab/InternVL3_5-8B
      args:
        - --served-model-name=OpenGVLab/InternVL3_5-8B
        - --tensor-parallel-size=4
        - --enable-prefix-caching
        - --max-num-seqs=16
        # One page of a document can take over 3,300 tokens, before the schema and the answer.
        - --max-model-len=16384
        - --gpu-memory-utilization=0.90
        # This model ships code of its own, which then runs in the pod.
        - --trust-remote-code
      resources:
        requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 4}
        limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: 4}
