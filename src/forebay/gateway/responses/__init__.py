"""The responses that the gateway keeps for its tenants, and those that it runs in the background."""
