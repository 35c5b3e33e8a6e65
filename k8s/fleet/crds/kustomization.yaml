apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gpuclusters.yaml, gpupools.yaml, gputenantquotas.yaml, inferenceendpoints.yaml, modelcaches.yaml]
