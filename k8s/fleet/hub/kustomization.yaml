apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../crds, ../namespace, rbac.yaml, people.yaml, operator.yaml]
configMapGenerator:
  - name: policies
    namespace: forebay-fleet
    files: [tenants.cedar]
    options: {disableNameSuffixHash: true}
