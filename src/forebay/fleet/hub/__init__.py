"""The operator. Each pass reads a snapshot, commits its decisions to the ledger in one write, and then acts."""
