"""The terms that an operator sets for a tenant while the system runs."""

import json
from collections.abc import Mapping
from typing import Any

from forebay.queue.records import decode_name, encode_name
from forebay.queue.scripts import Call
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


def read_tenants(name: str | None = None, changes: Mapping[str, Any] | None = None) -> Call[list[Tenant]]:
    """That tenant after `changes`, in which None unsets a term. Without a name, those that have terms or jobs."""
    fields = {
        "tenant": name is not None and encode_name(name),
        "changes": {term: value or False for term, value in changes.items()} if changes else False,
    }
    return Call("tenant", fields, _parse, is_durable=bool(changes))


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
