# As "keda", with no GPU server after 15 minutes without demand. One worker stays, to report the next job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forebay
resources: [../keda]
configMapGenerator:
  - name: worker
    behavior: merge
    literals:
      - FOREBAY_PROBE_ON_DEMAND=true
patches:
  - target: {kind: ScaledObject, name: vllm}
    patch: '[{"op": "replace", "path": "/spec/minReplicaCount", "value": 0}]'
