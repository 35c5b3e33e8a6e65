"""What runs in each GPU cluster: it fetches its orders from the hub, carries them out, and reports."""
