"""An app for Flower, which cannot read a queue's length through any transport but Celery's own."""

from celery import Celery
from kombu.transport.redis import PRIORITY_STEPS

from forebay.queue.calls import TALLY_STEP
from forebay.queue.connection import verifying_tls
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import load_settings


def create_flower_app() -> Celery:
    """For `celery -A MODULE flower`. It has no result backend, so Flower cannot show an answer."""
    return Celery(
        "forebay-flower",
        broker=verifying_tls(load_settings().shared_redis_url),
        # Flower adds up one list for each step, and the extra one has an entry for each waiting job.
        broker_transport_options={"priority_steps": [*PRIORITY_STEPS, TALLY_STEP]},
        task_default_queue=DEFAULT_QUEUE,
    )
