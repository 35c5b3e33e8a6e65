"""`forebay run` answers each row of a table of prompts."""

import re
import sys
from contextlib import closing
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Option

from forebay.cli import flags
from forebay.cli.batch.exits import exit_statuses
from forebay.errors import ConfigurationError
from forebay.terminal import say_json

_SHOWN_REQUESTS = 5
_DATA_URL = re.compile(r"data:[\w/+.-]+;base64,")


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
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="JSON Lines, JSON, CSV, TSV, Excel, Parquet, text or audio: files, a pattern, a folder or a URL. "
            "- is standard input.",
        ),
    ],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="OUTPUT", help=f"The results, {flags.OUTPUT_KINDS}"),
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
    n: Annotated[
        int | None, Option("--n", min=1, metavar="N", help="Samples of each row, which come as a list.")
    ] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=JSON", help="Any field of the request. Repeat for more.")
    ] = None,
    image: Annotated[
        list[str] | None, Option("--image", metavar="COLUMN", help="A column of pictures to send. Repeat for more.")
    ] = None,
    max_pixels: flags.MaxPixels = 2_000_000,
    where: Annotated[
        str | None, Option("--where", metavar="EXPRESSION", help="Only the rows for which it holds: 'score > 3'.")
    ] = None,
    as_: Annotated[str | None, Option("--as", metavar="NAME", help="The answer's column, in place of answer.")] = None,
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
        str | None,
        Option(
            "--id-column", metavar="NAME", help="Where the ids are, if not in id or custom_id. '' numbers the rows."
        ),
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
    """Run a table of prompts, or transcribe a folder of audio. After Ctrl-C or a crash, the same command resumes.

    With no Redis URL set it starts a private Redis and worker. With one, the workers on that Redis run the rows.
    """
    given = dict(locals())

    from forebay.local.worker import launched_worker
    from forebay.settings import load_settings

    settings = load_settings(servers=flags.joined(server), redis_url=redis_url, model=model)
    worker = None if dry_run else context.with_resource(launched_worker(settings))

    from forebay.local.stack import PrivateStack
    from forebay.runs.dry_run import preview
    from forebay.runs.flags import RunFlags, fields_given
    from forebay.runs.progress import Display
    from forebay.runs.rows import RowRun

    given |= {"set": fields_given(set_ or ()), "format": file_format and file_format.value}
    with RowRun(RunFlags.of(given), settings, Display(shows_answers=show)) as rows:
        if dry_run:
            rows.read(sources, output, writes=False)
            most_shown = _SHOWN_REQUESTS if sys.stdout.isatty() and limit is None else None
            raise typer.Exit(1 if preview(rows, _print_request, most_shown) else 0)
        if output is None:
            raise ConfigurationError("Say where the results go with -o OUTPUT, or pass --dry-run.")
        stack = rows.enter_context(closing(PrivateStack(worker))) if worker else None
        runner = rows.runner(stack, has_server_flag=bool(server))
        rows.read(sources, output)
        assert rows.output is not None
        with exit_statuses():
            journal = rows.answer(runner, rows.output.journal_path)
    raise typer.Exit(1 if journal.failed else 0)


def _print_request(line: dict[str, Any]) -> None:
    say_json(_with_files_cut(line) if sys.stdout.isatty() else line)


def _with_files_cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_files_cut(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_files_cut, value))
    return f"{value[:60]}..." if isinstance(value, str) and _DATA_URL.match(value) else value
