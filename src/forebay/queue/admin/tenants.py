"""The terms and the API keys that an operator sets for a tenant while the system runs."""

import difflib
import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field

from forebay.queue.admin.usage import read_usage
from forebay.queue.batches.records import all_batches
from forebay.queue.connection import Redis
from forebay.queue.records import DEFAULT_TENANT, decode_name, encode_name
from forebay.queue.scripts import ScriptCall
from forebay.settings import TenantLimits, load_settings

_API_KEYS = "forebay:v1:api_keys"
_ID_LENGTH = 11


class Tenant(TenantLimits):
    """A tenant as Redis has it. Its gateway limits are the stored ones, without those from the settings."""

    name: str
    weight: float
    max_in_flight: int | None = None
    max_backlog: int | None = None
    is_paused: bool = False
    paused_at: datetime | None = Field(default=None, exclude=True)
    backlog: int
    """How many of its jobs and rows have no outcome yet."""
    requests: int
    tasks: int


def read_tenants(name: str | None = None, changes: Mapping[str, Any] | None = None) -> ScriptCall[list[Tenant]]:
    """Apply `changes` to a tenant and read it; None unsets a term. With no name, read all that have terms or jobs."""
    fields = {
        "tenant": name is not None and encode_name(name),
        "changes": {term: value or False for term, value in changes.items()} if changes else False,
    }
    return ScriptCall("tenant", fields, _parse, is_durable=bool(changes))


def known_tenants(client: Redis, wanted: str) -> Iterator[str]:
    """Yield the name of each tenant that Redis knows of, with repeats. The places that are quick to read come first."""
    yield DEFAULT_TENANT
    # The list is a sample where there are many, so `wanted` is looked up by itself.
    (own,) = read_tenants(wanted).run(client)
    if own.backlog or own.model_fields_set - {"name", "weight", "backlog", "requests", "tasks"} or own.weight != 1:
        yield wanted
    yield from (tenant.name for tenant in read_tenants().run(client))
    yield from (batch.tenant for batch in islice(all_batches(client, tenant=wanted), 1))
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


class ApiKey(BaseModel):
    id: str
    """The start of the key, by which its holder can tell which it is."""
    tenant: str
    created: datetime
    revoked: datetime | None = None


def key_digest(key: str) -> str:
    """Return the digest under which a key is stored. A key is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def make_key(client: Redis, tenant: str) -> tuple[str, ApiKey]:
    key = f"fb-{secrets.token_hex(4)}{secrets.token_urlsafe(32)}"
    made = ApiKey(id=key[:_ID_LENGTH], tenant=tenant, created=_now(client))
    client.durably("HSET", _API_KEYS, key_digest(key), made.model_dump_json(exclude_none=True))
    return key, made


def list_keys(client: Redis) -> list[ApiKey]:
    return sorted(_by_digest(client).values(), key=lambda key: (key.tenant, key.created))


def revoke_key(client: Redis, key_or_id: str) -> ApiKey | None:
    for digest, key in _by_digest(client).items():
        if key.id == key_or_id or digest == key_digest(key_or_id):
            key.revoked = key.revoked or _now(client)
            client.durably("HSET", _API_KEYS, digest, key.model_dump_json())
            return key
    return None


def _by_digest(client: Redis) -> dict[str, ApiKey]:
    return {digest.decode(): ApiKey.model_validate_json(facts) for digest, facts in client.hscan_iter(_API_KEYS)}


def _now(client: Redis) -> datetime:
    return datetime.fromtimestamp(client.time()[0], UTC)


def doubt_about(client: Redis, name: str) -> str | None:
    """Return a warning about a tenant that was never seen, whose name may be mistyped."""
    known = set(load_settings().tenants)
    for each in known_tenants(client, name):
        known.add(each)
        if name in known:
            return None
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    hint = f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""
    return f"The tenant {name!r} has had no key, terms, jobs or usage.{hint}"
