"""OpenAI's Files API, and the store and the Redis records that files and batches share."""
