"""The GPU container: vLLM behind a GPU check, with a truthful /health and the metrics that vLLM lacks.

It runs on what vLLM's own image has installed, and imports nothing from forebay.
"""
