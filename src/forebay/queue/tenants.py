"""The terms that an operator sets for a tenant while the system runs."""

import json
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any

from forebay.queue.api_keys import list_keys
from forebay.queue.connection import Redis
from forebay.queue.records import DEFAULT_TENANT, decode_name, encode_name
from forebay.queue.scripts import ScriptCall
from forebay.queue.usage import read_usage
from forebay.settings import TenantLimits


class Tenant(TenantLimits):
    """Its limits at the gateway are those that are stored, and not those of the settings."""

    name: str
    weight: float
    max_in_flight: int | None = None
    max_backlog: int | None = None
    backlog: int
    """Its jobs that have no outcome yet."""
    requests: int
    tasks: int


def read_tenants(name: str | None = None, changes: Mapping[str, Any] | None = None) -> ScriptCall[list[Tenant]]:
    """That tenant after `changes`, in which None unsets a term. Without a name, those that have terms or jobs."""
    fields = {
        "tenant": name is not None and encode_name(name),
        "changes": {term: value or False for term, value in changes.items()} if changes else False,
    }
    return ScriptCall("tenant", fields, _parse, is_durable=bool(changes))


def known_tenants(client: Redis, wanted: str) -> Iterator[str]:
    """Yield each tenant that has left a trace, with repeats. The quick places come first."""
    yield DEFAULT_TENANT
    # The list is a sample where there are many, so `wanted` is looked up by itself.
    (own,) = read_tenants(wanted).run(client)
    if own.backlog or own.model_fields_set - {"name", "weight", "backlog", "requests", "tasks"} or own.weight != 1:
        yield wanted
    yield from (tenant.name for tenant in read_tenants().run(client))
    yield from (key.tenant for key in list_keys(client))
    yield from (usage.tenant for usage in read_usage(client, date.min, date.max))


def _parse(rows: list[Any]) -> list[Tenant]:
    tenants = (
        Tenant(
            name=decode_name(name),
            backlog=backlog,
            requests=requests,
            tasks=tasks,
            **{"weight": float(weight)} | json.loads(terms),
        )
        for name, terms, weight, backlog, requests, tasks in rows
    )
    return sorted(tenants, key=lambda tenant: tenant.name)
