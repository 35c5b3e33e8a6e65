# Workers and GPU servers each scale on their own, with KEDA in the namespace "keda".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forebay
resources: [../../base/queue, ../../base/vllm, vllm-scaled-object.yaml]
components: [../../components/keda-workers]
