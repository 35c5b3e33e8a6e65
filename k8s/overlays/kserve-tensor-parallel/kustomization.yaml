# As "kserve", with a vision model split over four GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forebay
resources: [../kserve]
configMapGenerator:
  - name: worker
    behavior: merge
    literals:
      - FOREBAY_ADMISSION__MAX_REQUESTS=16
patches:
  - path: inference-service.yaml
  - target: {kind: Job, name: download-model}
    patch: '[{"op": "replace", "path": "/spec/template/spec/containers/0/env/0/value", "value": "OpenGVLab/InternVL3_5-8B"}]'
