"""The process that runs a gateway's batches."""
