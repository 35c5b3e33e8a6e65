"""`forebay extract` turns a folder of documents into records."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from forebay.cli import flags
from forebay.cli.batch.exits import exit_statuses
from forebay.errors import InputError


def extract(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="FOLDER", help="PDFs, scans and photos, at any depth. It may be a URL.")
    ],
    schema: Annotated[
        list[str],
        Option(
            "--schema",
            metavar="SCHEMA",
            help="invoice, receipt, bank_statement, a JSON Schema file, FILE.py:CLASS, or fields: a,b:number. "
            "Repeat it, and each document's type is detected.",
        ),
    ],
    output: Annotated[str, Option("--output", "-o", metavar="OUTPUT", help=f"The records, {flags.OUTPUT_KINDS}")],
    server: flags.Servers = None,
    model: flags.Model = None,
    redis_url: flags.RedisUrl = None,
    concurrency: flags.Concurrency = 256,
    prompt: Annotated[
        str | None, Option("--prompt", metavar="TEXT", help="What else the model should know, or its file.")
    ] = None,
    keep_pages: Annotated[bool, Option("--keep-pages", help="Keep each page's answer apart.")] = False,
    max_pixels: flags.MaxPixels = 2_000_000,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    attempts: flags.Attempts = 3,
    no_turn: Annotated[bool, Option("--no-turn", help="Leave pages that seem to lie sideways as they are.")] = False,
    server_folder: Annotated[
        Path | None, Option("--server-folder", metavar="PATH", help="Where the server sees FOLDER, to send paths.")
    ] = None,
    limit: Annotated[int | None, Option("--limit", min=1, metavar="N", help="Only the first N documents.")] = None,
    retry_failed: flags.RetryFailed = False,
    keep_going: flags.KeepGoing = False,
    name: flags.BatchName = None,
    tenant: flags.BatchTenant = None,
    lane: flags.BatchLane = None,
    deadline: flags.Deadline = None,
    detach: flags.Detach = False,
) -> None:
    """Turn a folder of documents into records that fit a schema, with a vision model.

    The same command resumes, and picks up new and changed files.
    """
    from forebay.local.worker import launched_worker
    from forebay.settings import load_settings

    settings = load_settings(servers=flags.joined(server), redis_url=redis_url, model=model)
    worker = context.with_resource(launched_worker(settings))

    from forebay.batch.documents.journal import DocumentJournal
    from forebay.batch.documents.options import ExtractOptions
    from forebay.batch.documents.run import WINDOW_BYTES, DocumentBatch
    from forebay.batch.remote_output import output_at
    from forebay.batch.tracking import BatchTerms
    from forebay.documents import file_types
    from forebay.documents.decoders import require_decoders
    from forebay.files.folder import Folder
    from forebay.files.remote import shown
    from forebay.files.text import text_or_file
    from forebay.humanize import counted
    from forebay.local.stack import PrivateStack
    from forebay.runs.progress import Display, ProgressDisplay
    from forebay.runs.runner import Runner
    from forebay.runs.wording import reworded_errors
    from forebay.schemas.loading import load_schema
    from forebay.terminal import note

    terms = BatchTerms(name, tenant, lane, deadline)
    schemas = [load_schema(each) for each in schema]
    target = output_at(output)
    context.with_resource(reworded_errors(target.reworded))
    context.with_resource(target.opened())
    folder = Folder.at(source, output, file_types.is_document)
    others = folder.others_in_words
    if not folder.files:
        raise InputError(f"{shown(source)} has no {file_types.NAMES} file." + (others and f" It has: {others}."))
    if others:
        note(f"Left out, as no documents: {others}.")
    if not settings.redis_url:
        require_decoders()
        # The private worker is this user's own, and can read whatever a link in the folder leads to.
        settings = settings.model_copy(update={"documents": settings.documents.model_copy(update={"volume": "/"})})
    runner = Runner(
        settings,
        context.with_resource(closing(PrivateStack(worker))) if worker else None,
        concurrency,
        bool(server),
        window_bytes=WINDOW_BYTES,
        keeps_going=keep_going,
        terms=terms,
        detaches=detach,
    )
    given = {"model": settings.model, "max_tokens": max_tokens, "temperature": temperature}
    fields = {name: value for name, value in given.items() if value is not None}
    volume = Path(settings.documents.volume).resolve() if settings.documents.volume else None
    prompt = prompt and text_or_file(prompt, "--prompt")
    options = ExtractOptions(
        schemas, prompt, fields, max_pixels, attempts, keep_pages, volume, server_folder, not no_turn
    )

    with DocumentJournal(target.journal_path, options.digest, format_1_digest=options.format_1_digest) as journal:
        batch = DocumentBatch(folder, options, journal, limit)
        if changed := batch.drop_outdated(runner.forget, retries_failed=retry_failed):
            note(f"{counted(changed, 'file')} changed since the last run, and will be read again.")
        runner.keeps_going |= retry_failed and journal.answered > 0
        report = ProgressDisplay(journal, journal.done + batch.remaining, target.name, Display(target.reworded))
        with exit_statuses():
            runner.run(journal, batch.work(), batch.remaining, report, target, lambda: batch.finish(target))
    raise typer.Exit(1 if journal.failed else 0)
