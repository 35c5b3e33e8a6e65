"""The custom resources, as the Pydantic models from which their CRDs are made."""
