"""Learns from the workers' reports which model answers for a name, which may be an alias or none at all."""

import json
import logging
import time
from collections.abc import Sequence
from functools import cache

from forebay.batch.rows.cache import ServedModel
from forebay.protocol.routes import Route
from forebay.queue.admin.status import read_brief_status
from forebay.queue.admin.status_models import WorkerStatus
from forebay.queue.connection import Redis
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 2
"""A worker that has just started reports its servers' models within this time."""


def served_models(client: Redis, settings: Settings) -> ServedModel:
    give_up_at = time.monotonic() + _WAIT_SECONDS
    while True:
        workers = [each for each in read_brief_status(client).workers if each.is_alive and DEFAULT_QUEUE in each.queues]
        if any(server.routes for worker in workers for server in worker.servers) or time.monotonic() > give_up_at:
            break
        time.sleep(0.02)

    @cache
    def served_model(route: Route, name: str | None) -> str | None:
        found = {model for worker in workers for model in _models_at(worker, route, name, settings)}
        if len(found) == 1:
            return found.pop()
        what = f"the name {name!r}" if name else "rows that name none"
        logger.warning("--cache is not used for %s, since the workers do not say which one model answers for it.", what)
        return None

    return served_model


def _models_at(worker: WorkerStatus, route: Route, name: str | None, settings: Settings) -> Sequence[str]:
    servers = [server for server in worker.servers if route.name in server.routes]
    if not (name or worker.model):
        return [server.base_model for server in servers if server.base_model]
    declared = json.loads(text) if (text := worker.settings.get(f"models.{name}", "")).startswith("{") else {}
    model = (declared.get("target") or settings.target_of(name)) if name else worker.model
    return [offered for server in servers for offered in server.models if offered in (model, f"{model}:latest")]
