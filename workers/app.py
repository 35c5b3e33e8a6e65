"""The deployment's Celery app: `celery -A workers.app worker`, or `forebay worker --app workers.app`."""

from forebay import create_app
from workers.config import or_exit

app = or_exit(lambda: create_app("workers"))
app.conf.include = ["tasks.reviews"]
