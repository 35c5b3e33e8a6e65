"""`forebay usage`."""

import sys
from collections.abc import Iterable
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forebay.cli import flags
from forebay.cli.output import say, say_json, table
from forebay.cli.shared_redis import shared_redis
from forebay.errors import ConfigurationError

if TYPE_CHECKING:
    from forebay.queue.usage import Usage
    from forebay.settings import Settings

_GROUPS = ("day", "tenant", "model")
_AMOUNTS = ("requests", "input_tokens", "output_tokens", "cost")


def usage(
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="The first day; that of this month if unset.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day; today if unset.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant.")] = None,
    by: Annotated[str, typer.Option(metavar="NAMES", help="What makes a row.")] = ",".join(_GROUPS),
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Report tokens and cost by tenant, model and day. Days are in UTC."""
    from forebay.queue.usage import read_usage, today
    from forebay.settings import load_settings

    groups = list(dict.fromkeys(name.strip() for name in by.split(",")))
    if not set(groups) <= set(_GROUPS):
        raise ConfigurationError(f"Bad flag --by: it takes some of {', '.join(_GROUPS)}, with commas between them")
    if as_csv and as_json:
        raise ConfigurationError("Give --csv or --json, not both")
    first, last = _day("since", since), _day("until", until)
    with shared_redis(redis_url) as client:
        last = last or today(client)
        first = first or last.replace(day=1)
        if first > last:
            raise ConfigurationError(f"Bad flag --since: {first} is after {last}")
        used = [each for each in read_usage(client, first, last) if tenant in (None, each.tenant)]
    settings = load_settings(redis_url=redis_url)
    rows, total = _summed(used, groups, settings), next(iter(_summed(used, [], settings)), dict.fromkeys(_AMOUNTS, 0))
    if as_json:
        say_json({"since": str(first), "until": str(last), "usage": rows, "total": total})
    elif as_csv:
        from forebay.tables.writing import write_table

        cells = [[*list(row.values())[:-1], f"{row['cost']:.6f}"] for row in rows]
        write_table(sys.stdout.buffer, ".csv", [*groups, *_AMOUNTS], lambda: iter(cells))
    elif rows:
        lines = [list(row.values()) for row in rows] + [["total", *[" "] * (len(groups) - 1), *total.values()]]
        header = [name.upper().replace("_", " ") for name in (*groups, *_AMOUNTS)]
        say(table(header, ([*line[:-1], f"{line[-1]:,.4f}"] for line in lines), right_from=len(groups)))
    else:
        say(f"No tokens were used from {first} to {last}.")


def _day(flag: str, text: str | None) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text)
    except ValueError:
        raise ConfigurationError(f"Bad flag --{flag}: a date is written as YYYY-MM-DD") from None


def _summed(used: "Iterable[Usage]", groups: list[str], settings: "Settings") -> list[dict[str, Any]]:
    sums: dict[tuple[str, ...], list[float]] = {}
    for each in used:
        key = tuple(str(getattr(each, name)) for name in groups)
        amounts = *each[-3:], settings.cost_of(each.model, each.input_tokens, each.output_tokens)
        sums[key] = [before + amount for before, amount in zip(sums.get(key, [0] * 4), amounts, strict=True)]
    columns = (*groups, *_AMOUNTS)
    return [
        dict(zip(columns, (*key, *rest, round(cost, 9)), strict=True)) for key, (*rest, cost) in sorted(sums.items())
    ]
