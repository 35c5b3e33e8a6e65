"""Flower's app: `celery -A workers.flower flower --address=127.0.0.1`."""

from forebay import create_flower_app
from workers.config import or_exit

app = or_exit(create_flower_app)
