"""How code finds the job and the worker that it runs in. A producer imports this, and so it imports no worker."""
