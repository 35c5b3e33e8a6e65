"""The deployment's Celery app: `celery -A workers.app worker`, or `forebay worker --app workers.app`."""

import logging

from forebay import create_app
from workers.config import or_exit

app = or_exit(lambda: create_app("workers"))
app.conf.include = ["tasks.reviews"]

# The start, and servers as they come and go. `--loglevel INFO` would add two lines for every job.
for name in ("forebay", "celery.apps.worker"):
    logging.getLogger(name).setLevel(logging.INFO)
