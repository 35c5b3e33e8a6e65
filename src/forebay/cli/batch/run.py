"""`forebay run` answers each row of a file of prompts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from forebay.cli import flags
from forebay.cli.output import note
from forebay.errors import ConfigurationError, InputError
from forebay.humanize import counted

if TYPE_CHECKING:
    from forebay.batch.output import Output
    from forebay.batch.rows.reruns import Carried
    from forebay.batch.rows.results import RowJournal
    from forebay.batch.rows.run import RowBatch
    from forebay.queue.connection import Redis
    from forebay.settings import Settings
    from forebay.tables.reading import Table
    from forebay.tables.records import Layout


class Format(StrEnum):
    jsonl = "jsonl"
    json = "json"
    csv = "csv"
    tsv = "tsv"
    xlsx = "xlsx"
    parquet = "parquet"
    text = "text"


def _one_character(given: str | None) -> str | None:
    delimiter = "\t" if given in ("tab", r"\t") else given
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise typer.BadParameter("it is one character other than a quote, or the word tab")
    return delimiter


def run(
    context: typer.Context,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT",
            help="JSON Lines, JSON, CSV, TSV, Excel, Parquet, text, or a folder of audio. - is standard input.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUTPUT", help="The results: .jsonl, .json, .csv, .tsv, .xlsx or .parquet."),
    ] = None,
    server: flags.Servers = None,
    model: flags.Model = None,
    redis_url: flags.RedisUrl = None,
    concurrency: flags.Concurrency = 256,
    local_model: Annotated[
        bool, Option("--local-model", help="With no server set, serve a small real model on the CPU.")
    ] = False,
    template: Annotated[
        str | None, Option("--template", metavar="TEXT|FILE", help="The prompt in Jinja: 'Sum up: {{ review }}'.")
    ] = None,
    system: Annotated[
        str | None, Option("--system", metavar="TEXT", help="A system message or its file. It may be a template.")
    ] = None,
    schema: Annotated[
        str | None,
        Option("--schema", metavar="SCHEMA", help="A JSON Schema file, FILE.py:CLASS, or fields: a,b:number."),
    ] = None,
    attempts: flags.Attempts = 3,
    embed: Annotated[bool, Option("--embed", help="Ask for each prompt's embedding.")] = False,
    truncate: Annotated[bool, Option("--truncate", help="Embed the start of a text that is too long.")] = False,
    cache: Annotated[
        bool, Option("--cache", help="Reuse the answers that other runs with this flag have had.")
    ] = False,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    top_p: Annotated[
        float | None, Option("--top-p", min=0, max=1, metavar="P", callback=flags.finite, help="Nucleus sampling.")
    ] = None,
    seed: Annotated[int | None, Option("--seed", metavar="N", help="For answers that can be repeated.")] = None,
    stop: Annotated[list[str] | None, Option("--stop", metavar="TEXT", help="Ends an answer. Repeat for more.")] = None,
    limit: Annotated[int | None, Option("--limit", min=1, metavar="N", help="Only the first N rows.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the requests and a forecast; send nothing.")] = False,
    show: Annotated[bool, Option("--show", help="Also print each answer.")] = False,
    ordered: Annotated[bool, Option("--ordered", help="Put the results in the order of the input.")] = False,
    keep_columns: Annotated[bool, Option("--keep-columns", help="Also add the input's columns to them.")] = False,
    retry_failed: flags.RetryFailed = False,
    keep_going: flags.KeepGoing = False,
    name: flags.BatchName = None,
    tenant: flags.BatchTenant = None,
    lane: flags.BatchLane = None,
    deadline: flags.Deadline = None,
    detach: flags.Detach = False,
    id_column: Annotated[
        str | None, Option("--id-column", metavar="NAME", help="Where the ids are, if not in id or custom_id.")
    ] = None,
    file_format: Annotated[Format | None, Option("--format", help="Found from the file if it is left out.")] = None,
    encoding: flags.Encoding = None,
    sheet: flags.Sheet = None,
    delimiter: Annotated[
        str | None, Option("--delimiter", metavar="CHAR", callback=_one_character, help="What separates the cells.")
    ] = None,
    header_line: Annotated[
        int | None, Option("--header-line", min=1, max=10**9, metavar="N", help="The line that names the columns.")
    ] = None,
    quotes: Annotated[
        bool | None, Option("--quotes/--no-quotes", help="Whether quotes enclose cells, or are plain text.")
    ] = None,
    short_rows: Annotated[
        bool, Option("--short-rows", help="A line with too few cells is a row, and no half of one.")
    ] = False,
) -> None:
    """Run a file of prompts, or transcribe a folder of audio. After Ctrl-C or a crash, the same command resumes.

    With no Redis URL set it starts a private Redis and worker. With one, the workers on that Redis run the rows.
    """
    from forebay.local.worker import launched_worker
    from forebay.settings import load_settings

    settings = load_settings(servers=flags.joined(server), redis_url=redis_url, model=model)
    worker = None if dry_run else context.with_resource(launched_worker(settings))

    from forebay.batch.output import Output
    from forebay.batch.rows.audio_folder import AudioFolder, is_recording
    from forebay.batch.rows.options import RowOptions
    from forebay.batch.rows.results import RowJournal
    from forebay.batch.rows.run import RowBatch
    from forebay.batch.rows.summary import summarize_input
    from forebay.batch.rows.templates import Template
    from forebay.batch.tracking import BatchTerms
    from forebay.cli.batch.dry_run import preview
    from forebay.cli.batch.progress import ProgressDisplay
    from forebay.cli.batch.runner import Planning, Runner
    from forebay.files.text import text_or_file
    from forebay.messages.parse import EnqueueSettings
    from forebay.schemas.loading import load_schema
    from forebay.tables.records import Layout

    terms = BatchTerms(name, tenant, lane, deadline)
    sizer = EnqueueSettings.of(settings).sizer
    given = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed, "stop": stop or None}
    sampling = {name: value for name, value in given.items() if value is not None}
    if embed and (sampling or system or schema):
        raise ConfigurationError("--embed takes no --system, --schema or sampling flag")
    if truncate and not embed:
        raise ConfigurationError("--truncate is for --embed")
    audio = AudioFolder(source, output) if source.is_dir() or is_recording(source) else None
    if audio and (template or system or schema or embed or max_tokens or stop or id_column):
        raise ConfigurationError("Of the flags that shape a request, audio takes --temperature, --top-p and --seed")
    if audio and audio.folder.others_in_words:
        note(f"These files are not audio, and are left out: {audio.folder.others_in_words}.")
    options = RowOptions(
        settings.model,
        None if template is None else Template.of_prompt(template),
        system and text_or_file(system, "--system"),
        sampling,
        None if schema is None else load_schema(schema),
        embed,
        id_column,
        attempts,
        truncate,
        audio.path_of if audio else None,
    )
    if file_format is Format.tsv:
        file_format, delimiter = Format.csv, delimiter or "\t"
    layout = Layout(
        options.required,
        options.optional,
        file_format,
        encoding,
        delimiter,
        header_line,
        quotes,
        sheet,
        short_rows,
        options.reads_all,
    )

    if dry_run:
        with nullcontext(audio) if audio else _table_at(source, layout) as table:
            found = summarize_input(table, options, limit)
            raise typer.Exit(1 if preview(table, options, found, settings, is_limited=limit is not None) else 0)
    if output is None:
        raise ConfigurationError("Say where the results go with -o OUTPUT, or pass --dry-run.")
    runner = Runner(
        settings, worker, concurrency, bool(server), local_model, keeps_going=keep_going, terms=terms, detaches=detach
    )
    target = Output(output)
    with nullcontext(audio) if audio else _table_at(source, layout, target) as table:
        target.check()
        found = summarize_input(table, options, limit)
        target.check_room(found.count)
        with RowJournal(target.journal_path, found.digest, takes_other_digests=True) as journal:
            batch = RowBatch(table, options, found, journal, sizer, runner.forget)
            if journal.has_other_digests:
                runner.check_may_change(journal)
            _say_what_is_kept(journal, batch.take_up(retries_failed=retry_failed))
            # Rows that failed among others that were answered are likely to fail alike again.
            runner.keeps_going |= retry_failed and journal.answered > 0
            report = ProgressDisplay(journal, journal.done + batch.unrecorded, output, show_answers=show)
            finish = partial(batch.finish, target, ordered=ordered, keeps_columns=keep_columns)
            planning = Planning(batch.restore, partial(_cache_for, batch, settings) if cache else None)
            runner.run(journal, batch.work(), batch.unrecorded, report, finish, planning)


@contextmanager
def _table_at(source: Path, layout: "Layout", target: "Output | None" = None) -> Iterator["Table"]:
    from forebay.files.source import Source
    from forebay.tables.reading import Table

    with Source.of(source) as file:
        if target and (file.is_at(target.path) or file.is_at(target.journal_path)):
            raise InputError(f"The output is the input, {source}. Choose another.")
        yield Table(file, layout)


def _say_what_is_kept(journal: "RowJournal", carried: "Carried | None") -> None:
    from forebay.batch.rows.reruns import earlier_path

    if carried:
        note(f"The input has changed since the last run, and {counted(carried.kept, 'result')} can be kept.")
    if carried and carried.set_aside:
        note(f"Moved to {earlier_path(journal)}, since no row asks for it now: {counted(carried.set_aside, 'answer')}.")


def _cache_for(batch: "RowBatch", settings: "Settings", client: "Redis", tenant: str) -> AbstractContextManager[None]:
    from forebay.batch.rows.cache import ReplyCache
    from forebay.batch.rows.served_models import served_models
    from forebay.settings.loading import cache_folder

    path = cache_folder() / "replies-1.sqlite"
    return batch.using(ReplyCache(path, settings.cache_bytes, tenant, served_models(client, settings)))
