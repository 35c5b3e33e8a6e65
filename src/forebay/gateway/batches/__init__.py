"""OpenAI's Batch API, and the process that feeds its batches through the queue."""
