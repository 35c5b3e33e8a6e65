# The hub and the agent apply the same namespace, so that in a cluster that is both neither takes the other's labels.
apiVersion: v1
kind: Namespace
metadata:
  name: forebay-fleet
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
    # Lets the operator through the network policy of Forebay's Redis.
    forebay.dev/producer: "true"
