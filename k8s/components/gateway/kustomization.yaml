# Two gateways. The secret `gateway` gives them a key and an object store, as docs/deploy.md shows.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [gateway.yaml, network-policy.yaml]
