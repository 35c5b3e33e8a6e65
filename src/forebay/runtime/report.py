"""What a worker tells operators about itself, through Redis."""

from collections.abc import Collection, Mapping
from typing import cast

from forebay.client.servers import Servers
from forebay.queue.records import Need, Rule
from forebay.queue.status import BreakerState, ServerReport, WorkerReport


def report(name: str, concurrency: int, queues: Collection[str], servers: Servers, rules: Mapping[Need, Rule]) -> bytes:
    """Safe to call from any thread."""
    views = [
        ServerReport(
            url=server.url,
            breaker=cast(BreakerState, server.breaker.state),
            is_ready=server.is_ready,
            models=list((server.catalog and server.catalog.models) or ()),
            problem=str(server.problem) if server.problem else None,
        )
        for server in servers.all
    ]
    settings = servers.settings
    said = WorkerReport(
        name=name,
        queues=list(queues),
        concurrency=concurrency,
        max_requests=settings.admission.max_requests,
        admission=settings.admission,
        rules={need.encode(): rule for need, rule in rules.items()},
        model=settings.model and settings.target_of(settings.model),
        servers=views,
    )
    return said.model_dump_json().encode()
