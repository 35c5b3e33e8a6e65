apiVersion: forebay.dev/v1alpha1
kind: InferenceEndpoint
metadata: {name: qwen, namespace: search}
spec:
  model: {source: huggingface, name: Qwen/Qwen2.5-7B-Instruct}
  resources: {gpuPool: h100, gpuCount: 2, tier: on-demand}
