"""An app for Flower, which cannot read a queue's length through any transport but Celery's own."""

import re
from typing import Any

from celery import Celery
from kombu.transport.redis import PRIORITY_STEPS

from forebay.celery_app.broker import TIMEOUTS, broker_tls, broker_urls
from forebay.queue.connection import sentinel_options
from forebay.queue.producer import TALLY_STEP
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import load_settings
from forebay.settings.redis_url import parse_redis_url
from forebay.system.extras import require_extra


def create_flower_app() -> Celery:
    """Return the app for `celery -A MODULE flower`. It has no result backend, so Flower cannot show an answer."""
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
        control="forebay.celery_app.control:Control",
        task_default_queue=DEFAULT_QUEUE,
    )
    app.settings = settings
    _guard_flower()
    return app


def _guard_flower() -> None:
    """Make Flower's command start a server that, while it has no login, refuses other sites' pages."""
    require_extra("flower", ("flower",), "Flower is not installed.")
    import flower.app
    import flower.command
    from tornado.web import ErrorHandler

    class GuardedFlower(flower.app.Flower):
        def find_handler(self, request: Any, **options: Any) -> Any:
            if self.options.basic_auth or self.options.auth or not _is_from_elsewhere(request):
                return super().find_handler(request, **options)
            return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})

    # Flower has no option for this, and checks a request's origin only when it has a login.
    flower.command.Flower = GuardedFlower


def _is_from_elsewhere(request: Any) -> bool:
    # Any site can point a name of its own at this machine, and is then of the same origin.
    if not re.fullmatch(r"localhost|[0-9.]+|\[[0-9a-f:]+\]", request.host_name):
        return True
    header = request.headers.get
    if header("Origin") not in (None, f"{request.protocol}://{request.host}"):
        return True
    is_a_link = request.method == "GET" and header("Sec-Fetch-Dest") == "document"
    return header("Sec-Fetch-Site") not in (None, "none", "same-origin") and not is_a_link
