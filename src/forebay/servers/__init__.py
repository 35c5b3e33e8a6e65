"""The pool of inference servers that the client, the worker and the gateway all send their requests through."""
