# As "keda", with the gateway.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forebay
resources: [../keda]
components: [../../components/gateway]
