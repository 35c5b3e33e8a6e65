"""`forebay batch` lists, shows and controls batches, whichever way they came."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import checked, shared_redis
from forebay.errors import ConfigurationError, InputError, QueueError
from forebay.humanize import counted
from forebay.runs.watching import batch_table, details_in_words, follow, progress_line
from forebay.terminal import note, say, say_json

if TYPE_CHECKING:
    from forebay.queue.batches.controls import Action
    from forebay.queue.batches.records import BatchRecord
    from forebay.queue.batches.reports import BatchDetails, BatchReport
    from forebay.queue.connection import Redis

batch = typer.Typer(no_args_is_help=True, help="List, watch, hold, hurry and download batches.")

Which = Annotated[str, typer.Argument(metavar="BATCH", help="A batch's id or name.")]

_LISTED = 20


@batch.command("list")
def list_(
    tenant: Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Only this tenant's.")] = None,
    limit: Annotated[
        int, typer.Option("--limit", min=0, metavar="N", help="The newest N that have ended; 0 is all.")
    ] = _LISTED,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """List all batches that are open, and then the newest that have ended."""
    from forebay.queue.admin.status import read_brief_status
    from forebay.queue.batches.records import all_batches
    from forebay.queue.batches.reports import report_of
    from forebay.settings import load_settings

    settings, tenant = load_settings(redis_url=redis_url), tenant if tenant is None else checked("tenant", tenant)
    with shared_redis(redis_url) as client:
        found = {each.id: each for each in all_batches(client, tenant=tenant, only_open=True, with_report=True)}
        others = (each for each in all_batches(client, tenant=tenant, with_report=True) if each.id not in found)
        ended, status = list(islice(others, limit + 1 if limit else None)), read_brief_status(client)
    reports = [report_of(each, status, settings) for each in (*found.values(), *ended[: limit or None])]
    has_more = 0 < limit < len(ended)
    if as_json:
        say_json({"batches": [report.model_dump(mode="json") for report in reports], "has_more": has_more})
    else:
        say(batch_table(reports) if reports else "There is no batch.")
        if has_more:
            say("More have ended before these. --limit 0 lists all.")


@batch.command()
def show(which: Which, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Show a batch's terms, counts, cost and forecast, and its failed rows by cause."""
    with _found(which, redis_url) as (client, found):
        details = _details(client, found.id, redis_url)
    if as_json:
        say_json(details.model_dump(mode="json"))
    else:
        say("\n".join(details_in_words(details)))


@batch.command()
def watch(which: Which, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Follow a batch until it ends. The exit status is 1 unless every row was answered. Ctrl-C leaves it running."""
    from forebay.settings import load_settings

    def show_line(report: "BatchReport") -> None:
        if as_json:
            say_json(report.model_dump(mode="json"))
        else:
            say(progress_line(report))

    with _found(which, redis_url) as (client, found):
        report = follow(client, found.id, load_settings(redis_url=redis_url), show_line)
    raise typer.Exit(report.state != "completed" or report.failed > 0)


@batch.command()
def pause(which: Which, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Start no more of a batch's rows. Those that run go on."""
    _control(which, "pause", as_json, redis_url)


@batch.command()
def resume(which: Which, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """End a batch's pause."""
    _control(which, "resume", as_json, redis_url)


@batch.command()
def cancel(which: Which, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Stop a batch, with its running rows. It keeps the answers that it has."""
    _control(which, "cancel", as_json, redis_url)


@batch.command("set")
def set_(
    which: Which,
    lane: Annotated[
        str | None, typer.Option("--lane", metavar="LANE", help="critical, default, batch or sheddable.")
    ] = None,
    deadline: Annotated[
        str | None, typer.Option("--deadline", metavar="WHEN", help="Such as 8h, 08:00 or none.")
    ] = None,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Change a batch's lane or its deadline."""
    if lane is None and deadline is None:
        raise ConfigurationError("Give --lane or --deadline")
    _control(which, "set", as_json, redis_url, lane, deadline)


@batch.command()
def retry(which: Which, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Run a batch's failed rows again, as part of the same batch. For a command's batch, this runs that command."""
    from forebay.batch.retries import NeedsItsCommand, retry_batch
    from forebay.queue.batches.failures import failed_count
    from forebay.runs.commands import run_command_again
    from forebay.settings import load_settings

    settings = load_settings(redis_url=redis_url)
    with _found(which, redis_url) as (client, found):
        try:
            retried = retry_batch(client, found, settings)
        except NeedsItsCommand:
            run_command_again(found.id, settings.shared_redis_url)
            raise
    left = max(failed_count(found) - retried, 0)
    if as_json:
        say_json({"id": found.id, "retried": retried, "skipped": left})
    else:
        say(f"Running {counted(retried, 'row')} of {found.id} again." if retried or left else "No row has failed.")
        if left:
            cause = "Its command has to mend those" if found.feeder else "They were cancelled, or have no dead letter"
            say(f"{counted(left, 'failed row')} cannot run again from here. {cause}.")
    raise typer.Exit(left > 0)


@batch.command()
def download(
    which: Which,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=".jsonl, .csv, .tsv, .xlsx or .parquet; standard output if unset."
        ),
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only the rows that have failed.")] = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Write the results that a batch has so far, as JSON Lines or as a table."""
    from forebay.batch.downloads import is_download_of
    from forebay.batch.journal import is_being_written
    from forebay.batch.output import Output
    from forebay.files.atomic import atomic_write, check_own

    with _found(which, redis_url) as (client, found):
        pieces = _results(client, found, only_failed=failed)
        if output is None or output == Path("-"):
            sys.stdout.buffer.writelines(pieces)
            return
        if Output(output).is_table:
            _write_table(client, found, pieces, output, only_failed=failed)
            return
        if Output(output).journal_path != output:
            raise InputError(f"Cannot write {output}: a download is JSON Lines or a table, so name it .jsonl or .csv")
        check_own(output, "download of this batch", partial(is_download_of, found.id))
        if is_being_written(output):
            raise InputError(f"Another command is writing {output}. Choose another name.")
        rows = 0
        with atomic_write(output) as file:
            for piece in pieces:
                file.write(piece)
                rows += piece.count(b"\n")
    note(f"Wrote {counted(rows, 'row')} to {output}." + " The batch has not ended." * (not found.has_ended))


def _write_table(
    client: "Redis", found: "BatchRecord", pieces: Iterator[bytes], output: Path, *, only_failed: bool
) -> None:
    from forebay.batch.downloads import lines_in, mended_results
    from forebay.batch.exports import export, requests_of
    from forebay.batch.output import Output
    from forebay.batch.remote_store import RemoteStore
    from forebay.files.atomic import atomic_write

    if output.exists():
        raise InputError(f"{output} exists. Choose another name, or delete it.")
    Output(output).check()
    with atomic_write(output) as file:
        requests, mended = requests_of(client, found), mended_results(client, found.id, RemoteStore(client).read)
        rows = export(file, output.suffix.lower(), lines_in(pieces), requests, mended, only_failed=only_failed)
    note(f"Wrote {counted(rows, 'row')} to {output}." + " The batch has not ended." * (not found.has_ended))


def _results(client: "Redis", found: "BatchRecord", *, only_failed: bool) -> Iterator[bytes]:
    from forebay.batch import downloads
    from forebay.batch.remote_store import RemoteStore, require_gateway

    if found.feeder == "command":
        return downloads.journal_results(found, only_failed=only_failed)
    if found.feeder is None:
        return downloads.job_results(client, found.id, only_failed=only_failed)
    require_gateway(client, "The results are in a gateway's store")
    kinds = [downloads.ERROR] if only_failed else [downloads.OUTPUT, downloads.ERROR]
    return downloads.stored_results(client, found.id, RemoteStore(client).read, kinds)


@contextmanager
def _found(which: str, redis_url: str | None) -> "Iterator[tuple[Redis, BatchRecord]]":
    from forebay.queue.batches.records import find_batch

    with shared_redis(redis_url) as client:
        if (found := find_batch(client, which)) is None:
            raise QueueError(f"No batch has the id or the name {which[:300]!r}. `forebay batch list` lists them.")
        yield client, found


def _details(client: "Redis", batch_id: str, redis_url: str | None) -> "BatchDetails":
    from forebay.queue.batches.records import read_batch
    from forebay.queue.batches.reports import details_of
    from forebay.settings import load_settings

    if (found := read_batch(client, batch_id)) is None:
        raise QueueError(f"The batch {batch_id} is no longer known to this Redis")
    return details_of(client, found, load_settings(redis_url=redis_url))


def _control(
    which: str,
    action: "Action",
    as_json: bool,
    redis_url: str | None,
    lane: str | None = None,
    deadline: str | None = None,
) -> None:
    from forebay.queue.batches.controls import control

    with _found(which, redis_url) as (client, found):
        control(client, found.id, action, lane=lane, deadline=deadline)
        details = _details(client, found.id, redis_url)
    if as_json:
        say_json(details.model_dump(mode="json"))
    elif action == "set":
        say("\n".join(details_in_words(details.model_copy(update={"failures": []}))))
    else:
        say(progress_line(details))
    # A resume does not end a hold that has another cause.
    raise typer.Exit(action == "resume" and details.state in ("paused", "held"))
