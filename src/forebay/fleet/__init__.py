"""GPU pools, quotas and model endpoints over several Kubernetes clusters. Only the `fleet` command imports it."""
