"""Speed and memory, measured beside a peer in one run. `make bench` runs them; docs/performance.md has the figures."""
