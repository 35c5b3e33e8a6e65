"""What `forebay run` and `forebay extract` share: finding workers, feeding them, and stopping cleanly."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import typer

from forebay.batches.errands import Errand
from forebay.batches.feeder import WINDOW_BYTES, Feeder
from forebay.batches.journal import Journal, Result
from forebay.cli.interrupts import INTERRUPTED, Interrupts
from forebay.cli.report import Report
from forebay.errors import ConfigurationError
from forebay.local.stack import run_privately
from forebay.queue import calls
from forebay.queue.connection import check_redis, connect, translated_errors
from forebay.queue.records import DEFAULT_QUEUE
from forebay.redis_url import public_url
from forebay.runtime.intake import Intake
from forebay.settings import Settings

_IDS_A_CALL = 500


@dataclass
class Runner:
    settings: Settings
    concurrency: int
    has_server_flag: bool
    local_model: bool | None = None
    """None for a command that has no such flag."""
    window_bytes: int = WINDOW_BYTES

    def __post_init__(self) -> None:
        if not (self.settings.redis_url or self.settings.servers or self.local_model):
            other = "" if self.local_model is None else ", or --local-model to try a small one"
            raise ConfigurationError(f"No inference server is set. Pass --server URL{other}.")
        if self.local_model and self.settings.redis_url:
            raise ConfigurationError("--local-model needs a private Redis, so redis_url has to be unset")

    def forget(self, job_ids: Iterable[str]) -> None:
        """A crash can leave a job's outcome in a shared Redis, where the next try would find it."""
        if url := self.settings.redis_url:
            ids = iter(job_ids)
            with translated_errors(url), connect(url) as client:
                while some := list(islice(ids, _IDS_A_CALL)):
                    calls.forget(some).run(client)

    def run(
        self, journal: Journal, work: Iterator[Errand | Result], count: int, report: Report, finish: Callable[[], None]
    ) -> None:
        """Always ends by raising the command's exit."""
        settings = self.settings

        async def feed(url: str) -> None:
            report.start()
            await Feeder(url, Intake.of(settings).capacity, work, count, journal, report.add, self.window_bytes).run()

        interrupts = Interrupts()
        with report:
            try:
                if count and settings.redis_url:
                    self._check_shared(report, journal.noun)
                    interrupts.run(feed(settings.redis_url))
                elif count:
                    has_own_model = bool(self.local_model) and not settings.servers
                    interrupts.run(run_privately(settings, self.concurrency, feed, local_model=has_own_model))
                finish()
            except KeyboardInterrupt:
                report.summarize(is_stopped=True)
                if settings.redis_url:
                    report.say(f"The workers go on with the queued {journal.noun}s, and a resume collects them.")
                raise typer.Exit(INTERRUPTED) from None
            report.summarize()
        raise typer.Exit(1 if journal.failed else 0)

    def _check_shared(self, report: Report, noun: str) -> None:
        url = self.settings.shared_redis_url
        check_redis(url)
        if self.has_server_flag:
            report.say(f"--server is not used: the workers on {public_url(url)} call their own servers.")
        with translated_errors(url), connect(url) as client:
            if not calls.census(DEFAULT_QUEUE).run(client).workers:
                report.say(
                    f"No worker is running on {public_url(url)}. The {noun}s wait until `forebay worker` starts."
                )
