"""A stand-in for vLLM, for tests and capacity planning. It is no model: its answers only echo the prompt."""
