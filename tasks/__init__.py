"""The deployment's own tasks. Copy one, and list its module in `workers/app.py`."""
