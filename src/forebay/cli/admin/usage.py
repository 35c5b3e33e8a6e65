"""`forebay usage` adds up the tokens and GPU-hours that were used, and their cost."""

import sys
from datetime import date
from typing import Annotated, Any, NamedTuple

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import shared_redis
from forebay.errors import ConfigurationError
from forebay.terminal import note, say, say_json, table

_GROUPS = ("day", "tenant", "model", "pool", "tier")
_TOKEN_AMOUNTS = ("requests", "input_tokens", "output_tokens", "cost", "cached_tokens")


class _Sums(NamedTuple):
    groups: list[str]
    rows: list[dict[str, Any]]
    total: dict[str, Any]


def usage(
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="The first day; that of this month if unset.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day; today if unset.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant.")] = None,
    by: Annotated[str, typer.Option(metavar="NAMES", help="What makes a row; also batch.")] = ",".join(_GROUPS),
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the tokens as CSV.")] = False,
    gpus: Annotated[bool, typer.Option("--gpus", help="With --csv, print a fleet's GPU-hours instead.")] = False,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Report tokens by tenant, model and day, and a fleet's GPU-hours by pool and tier, with costs. Days are in UTC."""
    from forebay.queue.admin.usage import read_gpu_usage, read_usage, split_by_batch, today
    from forebay.settings import load_settings

    groups = list(dict.fromkeys(name.strip() for name in by.split(",")))
    if not set(groups) <= {*_GROUPS, "batch"}:
        raise ConfigurationError(
            f"Bad flag --by: it takes some of {', '.join(_GROUPS)} and batch, with commas between them"
        )
    if as_csv and as_json:
        raise ConfigurationError("Give --csv or --json, not both")
    first, last = _day("since", since), _day("until", until)
    settings = load_settings(redis_url=redis_url)
    with shared_redis(redis_url) as client:
        last = last or today(client)
        first = first or last.replace(day=1)
        if first > last:
            raise ConfigurationError(f"Bad flag --since: {first} is after {last}")
        whole = read_usage(client, first, last)
        parts = split_by_batch(client, whole) if "batch" in groups else ((each, "", "") for each in whole)
        used = [
            each._asdict()
            | {"batch": batch, "batch_name": name}
            | {"cost": settings.cost_of(each.model, each.input_tokens, each.output_tokens, each.cached_tokens)}
            for each, batch, name in parts
            if tenant in (None, each.tenant)
        ]
        held = [each._asdict() for each in read_gpu_usage(client, first, last) if tenant in (None, each.tenant)]
    of_tokens = [name for name in groups if name not in ("pool", "tier")] + ["batch_name"] * ("batch" in groups)
    tokens = _sums(used, of_tokens, _TOKEN_AMOUNTS)
    hours = _sums(held, [name for name in groups if name not in ("model", "batch")], ("gpu_hours", "cost"))
    if as_json:
        period = {"since": str(first), "until": str(last)}
        say_json(period | {"usage": tokens.rows, "total": tokens.total, "gpus": hours.rows, "gpu_total": hours.total})
    elif as_csv:
        _write_csv(hours if gpus else tokens)
    else:
        tables = [_table(sums) for sums in (tokens, hours) if sums.rows]
        say("\n\n".join(tables) or f"No tokens were used{f' by {tenant!r}' * bool(tenant)} from {first} to {last}.")
        if unpriced := sorted({str(each["model"]) for each in used if each["cost"] is None}):
            note(f"No price is set for {', '.join(unpriced)}. It is models.NAME.input_price and output_price.")


def _day(flag: str, text: str | None) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text)
    except ValueError:
        raise ConfigurationError(f"Bad flag --{flag}: a date is written as YYYY-MM-DD") from None


def _sums(records: list[dict[str, Any]], groups: list[str], amounts: tuple[str, ...]) -> _Sums:
    def added(some: list[dict[str, Any]]) -> dict[str, Any]:
        # A sum that left out what has no price would pass for the whole cost.
        columns = {name: [record[name] for record in some] for name in amounts}
        return {name: None if None in values else round(sum(values), 9) for name, values in columns.items()}

    grouped: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for record in records:
        grouped.setdefault(tuple(str(record[name]) for name in groups), []).append(record)
    rows = [dict(zip(groups, key, strict=True)) | added(grouped[key]) for key in sorted(grouped)]
    return _Sums(groups, rows, added(records))


def _write_csv(sums: _Sums) -> None:
    from forebay.tables.writing import write_table

    cells = [[f"{value:.6f}" if isinstance(value, float) else value for value in row.values()] for row in sums.rows]
    write_table(sys.stdout.buffer, ".csv", [*sums.groups, *sums.total], lambda: iter(cells))


def _table(sums: _Sums) -> str:
    lines = [list(row.values()) for row in sums.rows]
    if sums.groups:
        lines.append(["total", *[" "] * (len(sums.groups) - 1), *sums.total.values()])
    header = [name.upper().replace("_", " ") for name in (*sums.groups, *sums.total)]
    cells = ([f"{value:,.4f}" if isinstance(value, float) else value for value in line] for line in lines)
    return table(header, cells, right_from=len(sums.groups))
