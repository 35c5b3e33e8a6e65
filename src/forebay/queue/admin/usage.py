"""What tenants have used. The finish script counts the tokens, and a fleet's operator the GPU-hours."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from forebay.queue.batches.records import USAGE_KINDS, all_batches
from forebay.queue.connection import AsyncRedis, Redis
from forebay.queue.records import decode_name, encode_name

KEPT_DAYS = 400


class TokenUsage(NamedTuple):
    day: date
    tenant: str
    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class GpuUsage(NamedTuple):
    day: date
    tenant: str
    pool: str
    tier: str
    gpu_hours: float
    cost: float


def today(client: Redis) -> date:
    return datetime.fromtimestamp(client.time()[0], UTC).date()


def read_usage(client: Redis, first: date, last: date) -> Iterator[TokenUsage]:
    for day in _kept_days(client, first, last):
        counts: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for field, amount in client.hscan_iter(f"forebay:v1:usage:{day}", count=1000):
            tenant, model, kind = field.decode().split(":")
            counts[decode_name(tenant), decode_name(model)][kind] = int(amount)
        for whose, amounts in sorted(counts.items()):
            yield TokenUsage(day, *whose, *(amounts.get(kind, 0) for kind in USAGE_KINDS))


def spent_this_month(client: Redis, tenant: str | None = None) -> dict[str, int]:
    """Return the tokens that count against each tenant's budget, or against that one's."""
    key = f"forebay:v1:usage:{today(client):%Y-%m}"
    if tenant is not None:
        return {tenant: int(client.hget(key, encode_name(tenant)) or 0)}
    return {decode_name(name): int(tokens) for name, tokens in client.hscan_iter(key, count=1000)}


def split_by_batch(client: Redis, usage: Iterable[TokenUsage]) -> Iterator[tuple[TokenUsage, str, str]]:
    """Yield each batch's part with its id and name, and then the rest: that of loose jobs and of forgotten batches."""
    # The batches are read first, or one that runs would seem to have used more than its tenant.
    parts = [
        (batch.id, batch.fact("name"), batch.tenant, batch.tokens) for batch in all_batches(client, with_report=True)
    ]
    rest = {(str(each.day), each.tenant, each.model): each for each in usage}
    for batch_id, name, tenant, counts in parts:
        for day, model, requests, prompts, answers, cached in counts:
            if whole := rest.get((day, tenant, model)):
                yield TokenUsage(whole.day, tenant, model, requests, prompts, answers, cached), batch_id, name
                rest[day, tenant, model] = whole._replace(
                    requests=whole.requests - requests,
                    input_tokens=whole.input_tokens - prompts,
                    output_tokens=whole.output_tokens - answers,
                    cached_tokens=whole.cached_tokens - cached,
                )
    yield from ((each, "", "") for each in rest.values() if each.requests)


def read_gpu_usage(client: Redis, first: date, last: date) -> Iterator[GpuUsage]:
    for day in _kept_days(client, first, last):
        for field, amounts in sorted(client.hscan_iter(_gpu_key(day), count=1000)):
            tenant, pool, tier = field.decode().split(":")
            yield GpuUsage(day, tenant, pool, tier, *json.loads(amounts))


async def write_gpu_usage(client: AsyncRedis, totals: Iterable[GpuUsage]) -> None:
    """Store GPU usage. Each entry is a whole day's total so far, so writing it again counts nothing twice."""
    async with client.pipeline(transaction=False) as pipeline:
        for day, tenant, pool, tier, *amounts in totals:
            pipeline.hset(_gpu_key(day), f"{tenant}:{pool}:{tier}", json.dumps(amounts))
            pipeline.expire(_gpu_key(day), timedelta(KEPT_DAYS))
        await pipeline.execute()


def _gpu_key(day: date) -> str:
    return f"forebay:v1:usage:gpu:{day}"


def _kept_days(client: Redis, first: date, last: date) -> list[date]:
    now = today(client)
    first = max(first, now - timedelta(KEPT_DAYS))
    return [first + timedelta(count) for count in range((min(last, now) - first).days + 1)]
