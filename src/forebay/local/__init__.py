"""A private Redis, worker and model, which last as long as the command that starts them."""
