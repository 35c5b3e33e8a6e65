"""`forebay tenant` lists tenants, and changes their limits and keys."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import checked, shared_redis
from forebay.errors import ConfigurationError
from forebay.terminal import note, say, say_json, table

if TYPE_CHECKING:
    from forebay.queue.admin.tenants import Tenant

tenant = typer.Typer(
    no_args_is_help=True, help="Show and pause the tenants, and change their weights, limits and keys."
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The tenant.")]
_UNSET = "none"


@tenant.command("list")
def list_(as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """List the tenants that have jobs, a weight or a limit."""
    from forebay.queue.admin.tenants import read_tenants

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
    max_lane: Annotated[str | None, typer.Option(metavar="LANE", help="Its highest lane at the gateway.")] = None,
    models: Annotated[str | None, typer.Option(metavar="NAMES", help="The models that it may ask for.")] = None,
    requests_per_minute: Annotated[str | None, typer.Option(metavar="N", help="Live requests and jobs.")] = None,
    tokens_per_minute: Annotated[str | None, typer.Option(metavar="N", help="In the two highest lanes.")] = None,
    max_stored_bytes: Annotated[str | None, typer.Option(metavar="N", help="The size of all its files.")] = None,
    token_budget: Annotated[str | None, typer.Option(metavar="N", help="Tokens in a calendar month.")] = None,
    new: Annotated[bool, typer.Option("--new", help="Although this Redis has never seen the tenant.")] = False,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Change a tenant's terms for all workers and gateways at once. The value `none` returns one to the settings."""
    from forebay.queue.admin.tenants import doubt_about, read_tenants
    from forebay.settings.values import Amount, Lane, Names, Weight

    given = (
        ("weight", Weight, weight),
        ("max_in_flight", Amount, max_in_flight),
        ("max_backlog", Amount, max_backlog),
        ("max_lane", Lane, max_lane),
        ("models", Names, models),
        ("requests_per_minute", Amount, requests_per_minute),
        ("tokens_per_minute", Amount, tokens_per_minute),
        ("max_stored_bytes", Amount, max_stored_bytes),
        ("token_budget", Amount, token_budget),
    )
    changes = {term: _value(term, kind, text) for term, kind, text in given if text is not None}
    if not changes:
        raise ConfigurationError("Give --weight, --max-in-flight, --max-backlog or a limit at the gateway; see --help")
    call = read_tenants(checked("tenant", name), changes)
    with shared_redis(redis_url) as client:
        # A limit on a mistyped name would leave the real tenant with none.
        if not new and (doubt := doubt_about(client, name)):
            raise ConfigurationError(f"{doubt} Nothing was set. For a new tenant, add --new.")
        _show(call.run(client), as_json)


@tenant.command()
def pause(name: Name, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Start no more of a tenant's jobs and rows, and refuse its live requests. New jobs and batches are accepted."""
    _set_paused(name, as_json, redis_url, is_paused=True)


@tenant.command()
def resume(name: Name, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """End a tenant's pause."""
    _set_paused(name, as_json, redis_url, is_paused=False)


def _set_paused(name: str, as_json: bool, redis_url: str | None, *, is_paused: bool) -> None:
    from forebay.queue.admin.tenants import doubt_about, read_tenants

    with shared_redis(redis_url) as client:
        if doubt := doubt_about(client, checked("tenant", name)):
            raise ConfigurationError(f"{doubt} Nothing was changed.")
        _show(read_tenants(name, {"is_paused": is_paused}).run(client), as_json)


@tenant.command()
def key(name: Name, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Make a key for the gateway. It is shown only now."""
    from forebay.queue.admin.tenants import doubt_about, list_keys, make_key

    with shared_redis(redis_url) as client:
        doubt = doubt_about(client, checked("tenant", name))
        secret, made = make_key(client, name)
        is_first = len(list_keys(client)) == 1
    if as_json:
        say_json(made.model_dump(mode="json") | {"key": secret})
    else:
        say(secret)
        note(f"This is the key {made.id} of the tenant {name}. Only its hash is stored, so keep it now.")
        if doubt:
            note(doubt)
        if is_first:
            note(
                "From now on the gateways refuse callers without a key. What those sent before is the tenant default's."
            )


@tenant.command()
def keys(as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """List the keys that have been made."""
    from forebay.queue.admin.tenants import list_keys

    with shared_redis(redis_url) as client:
        made = list_keys(client)
    if as_json:
        say_json({"keys": [each.model_dump(mode="json") for each in made]})
    elif made:
        rows = ((k.id, k.tenant, f"{k.created:%F %R}", k.revoked and f"{k.revoked:%F %R}") for k in made)
        say(table(("KEY", "TENANT", "MADE (UTC)", "REVOKED"), rows))
    else:
        say("No key has been made. Those in the settings are not listed.")


@tenant.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="KEY", help="The key, or its id as `forebay tenant keys` shows it.")],
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Revoke a key at every gateway at once. Its tenant's batches and jobs go on."""
    from forebay.queue.admin.tenants import revoke_key

    with shared_redis(redis_url) as client:
        revoked = revoke_key(client, key_id)
    if revoked is None:
        raise ConfigurationError("No such key. `forebay tenant keys` lists them; one in the settings is removed there.")
    if as_json:
        say_json(revoked.model_dump(mode="json"))
    else:
        say(f"The key {revoked.id} of the tenant {revoked.tenant} is revoked.")


def _value(term: str, kind: Any, text: str) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        return None if text.lower() == _UNSET else TypeAdapter(kind).validate_python(text)
    except ValidationError as error:
        raise ConfigurationError(f"Bad flag --{term.replace('_', '-')}: {error.errors()[0]['msg']}, or none") from None


def _show(tenants: "list[Tenant]", as_json: bool) -> None:
    if as_json:
        say_json({"tenants": [each.model_dump() for each in tenants]})
    elif tenants:
        header = ("TENANT", "WEIGHT", "MAX IN FLIGHT", "MAX BACKLOG", "BACKLOG", "OPEN REQUESTS", "RUNNING TASKS")
        rows = (
            (t.name, f"{t.weight:g}", t.max_in_flight, t.max_backlog, t.backlog, t.requests, t.tasks) for t in tenants
        )
        say(table(header, rows, right_from=1))
        for each in tenants:
            if each.is_paused:
                say(f"The tenant {each.name} is paused, until `forebay tenant resume`.")
            if limits := _limits_of(each):
                say(f"At the gateway, {each.name} has {limits}.")
    else:
        say("No tenant has a job, a weight or a limit.")


def _limits_of(each: "Tenant") -> str:
    from forebay.settings import TenantLimits

    limits = each.model_dump(include=set(TenantLimits.model_fields), exclude_none=True)
    shown = {name: ",".join(value) if isinstance(value, tuple) else value for name, value in limits.items()}
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in shown.items())
