"""`forebay dead` lists, shows, retries and purges the dead letters of failed jobs."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from forebay import strict_json
from forebay.cli import flags
from forebay.cli.admin.shared_redis import checked, shared_redis
from forebay.errors import ConfigurationError, InvalidJob, QueueError
from forebay.humanize import counted
from forebay.terminal import say, say_json, table

if TYPE_CHECKING:
    from forebay.queue.admin.dead_letters import DeadLetter
    from forebay.queue.connection import Redis

_LISTED = 50
_SHOWN_MESSAGE = 80
_SHOWN_BYTES = 4096

dead = typer.Typer(rich_markup_mode=None)

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Dead letters.")]
Everything = Annotated[bool, typer.Option("--all", help="Every dead letter.")]
Tenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Those of this tenant.")]
Task = Annotated[str | None, typer.Option("--task", metavar="NAME", help="Those of this task.")]
Error = Annotated[str | None, typer.Option("--error", metavar="CLASS", help="Those that failed with this error.")]
Limit = Annotated[int, typer.Option("--limit", min=0, metavar="N", help="The newest N; 0 is all.")]


@dead.callback(invoke_without_command=True)
def _dead(
    context: typer.Context,
    tenant: Tenant = None,
    task: Task = None,
    error: Error = None,
    limit: Limit = _LISTED,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """List, show, retry and purge the jobs that failed. Alone it is `dead list`."""
    if context.invoked_subcommand is None:
        list_letters(tenant, task, error, limit, as_json, redis_url)
    else:
        # So a flag means the same before the subcommand as after it.
        context.default_map = {context.invoked_subcommand: context.params}


@dead.command("list")
def list_letters(
    tenant: Tenant = None,
    task: Task = None,
    error: Error = None,
    limit: Limit = _LISTED,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """List dead letters, newest first."""
    from forebay.queue.admin.dead_letters import all_dead_letters, matching

    with shared_redis(redis_url) as client:
        every = list(all_dead_letters(client))
    letters = matching(every, tenant, task, error)
    shown = letters[: limit or None]
    if as_json:
        say_json({"total": len(letters), "letters": list(map(_facts, shown))})
        return
    if shown:
        say(table(("ID", "FAILED (UTC)", "TASK", "TENANT", "ATTEMPTS", "ERROR"), map(_row, shown)))
    more = f", of which these are the newest {len(shown):,}. --limit 0 lists all" if len(shown) < len(letters) else ""
    share = f"{len(letters):,} of " if len(letters) < len(every) else ""
    say(f"{share}{counted(len(every), 'dead letter')}{more}.")
    if any(letter.cause.text not in (None, letter.cause.message) for letter in shown):
        say("`forebay dead show ID --prompt` has the text that is withheld.")


@dead.command()
def show(
    letter_id: Annotated[str, typer.Argument(metavar="ID", help="A dead letter.")],
    prompt: Annotated[
        bool, typer.Option("--prompt", help="Also the job's arguments, and the error's text, which may quote them.")
    ] = False,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Show one dead letter."""

    from forebay.queue.admin.dead_letters import read_dead_letter

    with shared_redis(redis_url) as client:
        letter = read_dead_letter(client, checked("id", letter_id))
    if letter is None:
        raise QueueError(f"There is no dead letter {letter_id}")
    facts = _facts(letter) | {"traceback": letter.cause.traceback} | (_private_facts(letter) if prompt else {})
    if as_json:
        say_json(facts)
        return
    for name, value in facts.items():
        text = strict_json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        say(f"{name + ':':<16}{'-' if text is None else text}".rstrip().replace("\n", "\n" + " " * 16))
    if not prompt:
        say("--prompt also shows its arguments and the error's text.")


@dead.command()
def retry(
    letter_ids: Ids = None,
    everything: Everything = False,
    tenant: Tenant = None,
    task: Task = None,
    error: Error = None,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Turn dead letters back into jobs, oldest first. An outcome never changes, so each gets a new id."""
    from forebay.messages.parse import EnqueueSettings
    from forebay.messages.retries import retry_letter
    from forebay.settings import load_settings

    intake = EnqueueSettings.of(load_settings(redis_url=redis_url))
    retried: dict[str, str] = {}
    skipped: dict[str, str] = {}
    with shared_redis(redis_url) as client:
        chosen = _chosen(client, letter_ids, everything, tenant, task, error)
        # Also if Redis fails midway, since nothing else tells the new ids.
        try:
            for letter_id in chosen:
                try:
                    retried[letter_id] = retry_letter(client, letter_id, intake)
                except InvalidJob as problem:
                    skipped[letter_id] = str(problem)
        finally:
            if as_json:
                say_json({"retried": retried, "skipped": skipped})
            else:
                lines = [f"{old} runs again as {new}" for old, new in retried.items()]
                lines += [f"{old} cannot run again. {why}" for old, why in skipped.items()]
                say("\n".join([*lines, f"Retried {counted(len(retried), 'job')}."]))
    raise typer.Exit(bool(skipped))


@dead.command()
def purge(
    letter_ids: Ids = None,
    everything: Everything = False,
    tenant: Tenant = None,
    task: Task = None,
    error: Error = None,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Delete dead letters. The jobs' outcomes stay."""
    from forebay.queue.admin.dead_letters import discard

    with shared_redis(redis_url) as client:
        chosen = _chosen(client, letter_ids, everything, tenant, task, error)
        purged = discard(client, chosen)
    missing = len(chosen) - purged if letter_ids else 0
    if as_json:
        say_json({"purged": purged, "missing": missing})
    else:
        say(f"Purged {counted(purged, 'dead letter')}." + f" Not found: {missing:,}." * bool(missing))
    raise typer.Exit(bool(missing))


def _chosen(client: "Redis", letter_ids: list[str] | None, everything: bool, *wanted: Any) -> list[str]:
    from forebay.queue.admin.dead_letters import all_dead_letters, matching

    if bool(letter_ids) == (everything or any(one is not None for one in wanted)):
        raise ConfigurationError("Give either ids, or --all, or any of --tenant, --task and --error")
    if letter_ids:
        return [checked("id", letter_id) for letter_id in dict.fromkeys(letter_ids)]
    return [letter.id for letter in reversed(matching(all_dead_letters(client), *wanted))]


def _row(letter: "DeadLetter") -> tuple[Any, ...]:
    from forebay.queue.records import WITHHELD

    message = letter.cause.message.removeprefix(letter.cause.type).replace(WITHHELD, "text withheld")
    error = f"{letter.cause.type}: {message[:_SHOWN_MESSAGE]}{'...' * (len(message) > _SHOWN_MESSAGE)}"
    return letter.id, f"{letter.failed_at:%Y-%m-%d %H:%M:%S}", letter.task, letter.tenant, letter.attempts, error


def _facts(letter: "DeadLetter") -> dict[str, Any]:
    return {
        "id": letter.id,
        "failed_at": letter.failed_at.isoformat(timespec="seconds"),
        "task": letter.task,
        "queue": letter.queue,
        "tenant": letter.tenant,
        "lane": letter.lane,
        "attempts": letter.attempts,
        "deaths": letter.deaths,
        "bytes": letter.size,
        "error": letter.cause.type,
        "message": letter.cause.message,
    }


def _private_facts(letter: "DeadLetter") -> dict[str, Any]:
    import json

    from kombu.utils import json as celery_json

    from forebay.messages.build import message_of
    from forebay.messages.parse import read_body

    whole = {"message": letter.cause.text, "traceback": letter.cause.whole_traceback}
    text: dict[str, Any] = {name: value for name, value in whole.items() if value}
    try:
        # Back to plain JSON, since Celery's has dates and the like.
        args, kwargs = json.loads(celery_json.dumps(read_body(message_of(letter))[:2]))
    except InvalidJob:
        return text | {"start": letter.message[:_SHOWN_BYTES].decode(errors="backslashreplace")}
    return text | {"server_message": letter.cause.server_message, "args": args, "kwargs": kwargs}
