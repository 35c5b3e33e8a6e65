"""Which clusters get which replicas. All of it is pure, and knows nothing of Kubernetes."""
