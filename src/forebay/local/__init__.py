"""A Redis, a worker, a gateway and a model, which last as long as the command that starts them."""
