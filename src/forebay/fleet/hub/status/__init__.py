"""Works out what the status of each resource says after a pass, and writes it."""
