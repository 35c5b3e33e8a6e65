"""The operator. Each pass reads the world, commits its decisions to the ledger in one write, and then acts."""
