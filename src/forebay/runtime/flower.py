"""An app for Flower, which cannot read a queue's length through any transport but Celery's own."""

from celery import Celery
from kombu.transport.redis import PRIORITY_STEPS

from forebay.queue.calls import TALLY_STEP
from forebay.queue.records import DEFAULT_QUEUE
from forebay.runtime.broker import broker_of
from forebay.settings import load_settings


def create_flower_app() -> Celery:
    """For `celery -A MODULE flower`. It has no result backend, so Flower cannot show an answer."""
    settings = load_settings()
    broker = broker_of(settings.shared_redis_url)
    app = Celery(
        "forebay-flower",
        broker=broker.url,
        broker_use_ssl=broker.use_ssl,
        control="forebay.runtime.control:Control",
        # Flower adds up one list for each step, and the extra one has an entry for each waiting job.
        broker_transport_options=broker.transport_options | {"priority_steps": [*PRIORITY_STEPS, TALLY_STEP]},
        task_default_queue=DEFAULT_QUEUE,
    )
    app.settings = settings
    return app
