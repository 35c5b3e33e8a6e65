"""`forebay tenant`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from forebay.cli import flags
from forebay.cli.output import say, say_json, table
from forebay.cli.shared_redis import checked, shared_redis
from forebay.errors import ConfigurationError

if TYPE_CHECKING:
    from forebay.queue.tenants import Tenant

tenant = typer.Typer(no_args_is_help=True, help="Show the tenants, and change their weights and limits.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
_UNSET = "none"


@tenant.command("list")
def list_(as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """List the tenants that have jobs, a weight or a limit."""
    from forebay.queue.tenants import read_tenants

    with shared_redis(redis_url) as client:
        _show(read_tenants().run(client), as_json)


@tenant.command("set")
def set_(
    name: Name,
    weight: Annotated[str | None, typer.Option(metavar="W", help="Its share of the tokens in a lane.")] = None,
    max_in_flight: Annotated[str | None, typer.Option(metavar="N", help="The most jobs that it has at work.")] = None,
    max_backlog: Annotated[
        str | None, typer.Option(metavar="N", help="The most unfinished jobs that it has in each lane.")
    ] = None,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Change a tenant's terms for all workers at once. The value `none` returns one to the settings."""
    from forebay.queue.tenants import read_tenants
    from forebay.settings.schema import Amount, Weight

    given = (("weight", Weight, weight), ("max_in_flight", Amount, max_in_flight), ("max_backlog", Amount, max_backlog))
    changes = {term: _number(term, kind, text) for term, kind, text in given if text is not None}
    if not changes:
        raise ConfigurationError("Give --weight, --max-in-flight or --max-backlog")
    call = read_tenants(checked("tenant", name), changes)
    with shared_redis(redis_url) as client:
        _show(call.run(client), as_json)


def _number(term: str, kind: Any, text: str) -> float | None:
    from pydantic import TypeAdapter, ValidationError

    try:
        return None if text.lower() == _UNSET else TypeAdapter[float](kind).validate_python(text)
    except ValidationError as error:
        raise ConfigurationError(f"Bad flag --{term.replace('_', '-')}: {error.errors()[0]['msg']}, or none") from None


def _show(tenants: "list[Tenant]", as_json: bool) -> None:
    if as_json:
        say_json({"tenants": [each.model_dump() for each in tenants]})
    elif tenants:
        header = ("TENANT", "WEIGHT", "MAX IN FLIGHT", "MAX BACKLOG", "BACKLOG", "REQUESTS", "TASKS")
        rows = (
            (t.name, f"{t.weight:g}", t.max_in_flight, t.max_backlog, t.backlog, t.requests, t.tasks) for t in tenants
        )
        say(table(header, rows, right_from=1))
    else:
        say("No tenant has a job, a weight or a limit.")
