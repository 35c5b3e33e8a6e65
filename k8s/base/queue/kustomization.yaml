# All that needs no GPU. Every pod sets enableServiceLinks to false, because the variables that Kubernetes would add
# (VLLM_PORT, FLOWER_PORT) are read as settings.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, redis.yaml, worker.yaml, flower.yaml, network-policies.yaml]
configMapGenerator:
  - name: worker
    literals:
      - FOREBAY_SERVERS=dns+http://vllm.forebay.svc:8000
      # A worker that exited while the model loads would only crash in a loop. It stays not ready instead.
      - FOREBAY_STARTUP_WAIT_SECONDS=inf
