"""Reading the tokens that tenants have used. The finish script counts them."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from forebay.queue.connection import Redis
from forebay.queue.records import decode_name

KEPT_DAYS = 400


class Usage(NamedTuple):
    day: date
    tenant: str
    model: str
    requests: int
    input_tokens: int
    output_tokens: int


def today(client: Redis) -> date:
    return datetime.fromtimestamp(client.time()[0], UTC).date()


def read_usage(client: Redis, first: date, last: date) -> Iterator[Usage]:
    now = today(client)
    first = max(first, now - timedelta(KEPT_DAYS))
    for day in (first + timedelta(count) for count in range((min(last, now) - first).days + 1)):
        counts: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for field, amount in client.hscan_iter(f"forebay:v1:usage:{day}", count=1000):
            tenant, model, kind = field.decode().split(":")
            counts[decode_name(tenant), decode_name(model)][kind] = int(amount)
        for whose, amounts in sorted(counts.items()):
            yield Usage(day, *whose, *(amounts.get(kind, 0) for kind in ("requests", "input", "output")))
