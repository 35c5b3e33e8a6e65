"""The state of the whole queue, the probes and the metrics."""
