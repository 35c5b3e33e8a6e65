"""`forebay run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forebay.cli import flags
from forebay.errors import ConfigurationError, InputError

if TYPE_CHECKING:
    from forebay.cli.report import Report
    from forebay.settings import Settings

_INTERRUPTED = 130


def run(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help='JSON Lines: {"id", "prompt"}, or OpenAI batch requests.')
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUTPUT", help="JSON Lines, one for each row.")],
    server: flags.Servers = None,
    model: flags.Model = None,
    redis_url: flags.RedisUrl = None,
    concurrency: flags.Concurrency = 256,
    local_model: Annotated[
        bool, typer.Option("--local-model", help="With no server set, serve a small real model on the CPU.")
    ] = False,
    show: Annotated[bool, typer.Option("--show", help="Also print each answer.")] = False,
) -> None:
    """Run a file of prompts. After Ctrl-C or a crash, the same command resumes.

    With no Redis URL set it starts a private Redis and worker. With one, the workers on that Redis run the rows.
    """
    import asyncio
    import hashlib
    import signal

    from forebay.batches.feeder import Feeder
    from forebay.batches.journal import Journal
    from forebay.batches.rows import read_rows
    from forebay.cli.report import Report
    from forebay.local.stack import run_privately
    from forebay.runtime.intake import Intake
    from forebay.settings import load_settings
    from forebay.text_file import TextFile

    settings = load_settings(servers=flags.joined(server), redis_url=redis_url, model=model)
    if not (settings.redis_url or settings.servers or local_model):
        raise ConfigurationError("No inference server is set. Pass --server URL, or --local-model to try a small one.")
    if local_model and settings.redis_url:
        raise ConfigurationError("--local-model needs a private Redis, so redis_url has to be unset")
    file = TextFile(source)
    if output.exists() and output.samefile(source):
        raise InputError(f"The output is the input, {source}. Choose another.")
    total, content_digest = file.survey()
    if not total:
        raise InputError(f"{source} has no rows")
    # Another model's answers are no more to be mixed in than another file's.
    digest = hashlib.sha256(f"{content_digest} {settings.model!r}".encode()).hexdigest()

    with Journal(output, digest) as journal, Report(journal, total, show_answers=show) as report:

        async def feed(url: str) -> None:
            report.start()
            rows = read_rows(file.lines(), settings.model)
            await Feeder(url, Intake.of(settings), rows, total, journal, report.add).run()

        # A shell script starts its background commands with SIGINT ignored, and SIGTERM has to work there too.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        try:
            if journal.done >= total:
                pass
            elif settings.redis_url:
                _check_shared(settings, report, has_server_flag=bool(server))
                asyncio.run(feed(settings.redis_url))
            else:
                asyncio.run(
                    run_privately(settings, concurrency, feed, local_model=local_model and not settings.servers)
                )
        except KeyboardInterrupt:
            report.summarize()
            if settings.redis_url:
                report.say("The workers go on with the rows that are already queued, and a resume collects them.")
            raise typer.Exit(_INTERRUPTED) from None
        report.summarize()
    raise typer.Exit(1 if journal.failed else 0)


def _check_shared(settings: "Settings", report: "Report", *, has_server_flag: bool) -> None:
    from forebay.queue import calls
    from forebay.queue.connection import check_redis, connect, translated_errors
    from forebay.queue.records import DEFAULT_QUEUE
    from forebay.redis_url import public_url

    url = settings.shared_redis_url
    check_redis(url)
    if has_server_flag:
        report.say(f"--server is not used: the workers on {public_url(url)} call their own servers.")
    with translated_errors(url), connect(url) as client:
        if not calls.census(DEFAULT_QUEUE).run(client).workers:
            report.say(f"No worker is running on {public_url(url)}. The rows wait until `forebay worker` starts.")
