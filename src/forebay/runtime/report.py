"""What a worker tells operators about itself, through Redis."""

import json
import zlib
from collections.abc import Collection, Mapping
from typing import cast

from forebay.client.servers import ServerPool
from forebay.queue.records import Need, Rule
from forebay.queue.status import BreakerState, ServerReport, WorkerReport
from forebay.settings import Settings

_SHARED = {"model", "models", "request_timeout_seconds", "retry", "admission", "scheduling", "capacity", "dead_letters"}
_MOST_NAMES = 20
_LONGEST_VALUE = 200


def shared_settings(settings: Settings) -> dict[str, str]:
    """Return by name the settings on which workers should agree, where they are not at their defaults."""
    values = settings.model_dump(mode="json", include=_SHARED, exclude_defaults=True)
    values["servers"] = sorted(server.url for server in settings.servers)
    values["tenants"] = {f"{name}.weight": each.weight for name, each in settings.tenants.items() if each.weight != 1}
    flat: dict[str, str] = {}
    for section, value in values.items():
        if isinstance(value, dict) and len(value) <= _MOST_NAMES:
            flat |= {f"{section}.{name}": _shown(each) for name, each in value.items()}
        else:
            flat[section] = _shown(value)
    return flat


def _shown(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= _LONGEST_VALUE else f"a long value with the checksum {zlib.crc32(text.encode()):08x}"


def worker_report(
    name: str,
    concurrency: int,
    queues: Collection[str],
    servers: ServerPool,
    rules: Mapping[Need, Rule],
    shared: dict[str, str],
) -> bytes:
    """Safe to call from any thread."""
    views = [
        ServerReport(
            url=server.url,
            breaker=cast(BreakerState, server.breaker.state),
            is_ready=server.is_ready and not (servers.problem_of(server) and not server.problem),
            models=list((server.catalog and server.catalog.models) or ()),
            problem=servers.problem_of(server) or server.breaker_reason,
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
        settings=shared,
    )
    return said.model_dump_json().encode()
