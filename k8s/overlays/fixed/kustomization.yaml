# One GPU server and two workers, with no autoscaler.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forebay
resources: [../../base/queue, ../../base/vllm]
replicas:
  - {name: vllm, count: 1}
  - {name: worker, count: 2}
