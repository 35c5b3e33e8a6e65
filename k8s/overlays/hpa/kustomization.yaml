# For a cluster without KEDA. It needs the Prometheus Operator, and prometheus-adapter with adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forebay
resources: [../../base/queue, ../../base/vllm, autoscalers.yaml]
components: [../../components/monitoring]
