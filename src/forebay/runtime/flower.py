"""An app for Flower, which cannot read a queue's length through any transport but Celery's own."""

from celery import Celery
from kombu.transport.redis import PRIORITY_STEPS

from forebay.queue.calls import TALLY_STEP
from forebay.queue.connection import sentinel_options
from forebay.queue.records import DEFAULT_QUEUE
from forebay.redis_url import parse_redis_url
from forebay.runtime.broker import TIMEOUTS, broker_tls, broker_urls
from forebay.settings import load_settings


def create_flower_app() -> Celery:
    """For `celery -A MODULE flower`. It has no result backend, so Flower cannot show an answer."""
    settings = load_settings()
    parts = parse_redis_url(settings.shared_redis_url)
    # Flower adds up one list for each step, and the extra one has an entry for each waiting job.
    options = {**TIMEOUTS, "priority_steps": [*PRIORITY_STEPS, TALLY_STEP]}
    if parts.master_name:
        # kombu tells connections apart by their options as JSON, which a Retry is not.
        options |= {"master_name": parts.master_name, "sentinel_kwargs": sentinel_options(parts) | {"retry": None}}
    app = Celery(
        "forebay-flower",
        broker=";".join(broker_urls(parts, "sentinel" if parts.master_name else "redis")),
        broker_use_ssl=broker_tls(parts),
        broker_transport_options=options,
        control="forebay.runtime.control:Control",
        task_default_queue=DEFAULT_QUEUE,
    )
    app.settings = settings
    return app
