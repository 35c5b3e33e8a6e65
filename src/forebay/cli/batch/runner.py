"""What `forebay run` and `forebay extract` share: finding workers, feeding them, and stopping cleanly."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import typer

from forebay.batch.early_stop import TRIAL_ROWS, EarlyStop
from forebay.batch.feeder import WINDOW_BYTES, Feeder
from forebay.batch.items import WorkItem
from forebay.batch.journal import Journal, Result
from forebay.cli.batch import progress
from forebay.cli.batch.progress import ProgressDisplay
from forebay.cli.interrupts import INTERRUPTED, Interrupts
from forebay.cli.output import harmless
from forebay.errors import ConfigurationError, InputError
from forebay.local.stack import run_privately
from forebay.messages.parse import EnqueueSettings
from forebay.queue import producer
from forebay.queue.admin import controls, demand
from forebay.queue.connection import check_redis, connect, translated_errors
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import Settings
from forebay.settings.redis_url import public_url
from forebay.system.aio import until_one_ends

_IDS_A_CALL = 500


@dataclass
class Runner:
    settings: Settings
    concurrency: int
    has_server_flag: bool
    local_model: bool | None = None
    """This is None for a command that has no such flag."""
    window_bytes: int = WINDOW_BYTES
    keeps_going: bool = False
    """Whether to go on when the first rows all fail alike."""

    def __post_init__(self) -> None:
        if not (self.settings.redis_url or self.settings.servers or self.local_model):
            other = "" if self.local_model is None else ", or --local-model to try a small one"
            raise ConfigurationError(f"No inference server is set. Pass --server URL{other}.")
        if self.local_model and self.settings.redis_url:
            raise ConfigurationError("--local-model needs a private Redis, so redis_url has to be unset")

    def forget(self, job_ids: Iterable[str]) -> None:
        """Remove these jobs' outcomes from a shared Redis, where a crash may have left them for the next try to
        find."""
        if url := self.settings.redis_url:
            ids = iter(job_ids)
            with translated_errors(url), connect(url) as client:
                while some := list(islice(ids, _IDS_A_CALL)):
                    producer.forget(some).run(client)

    def run(
        self,
        journal: Journal,
        work: Iterator[WorkItem | Result],
        count: int,
        report: ProgressDisplay,
        finish: Callable[[], None],
    ) -> None:
        """Do the `count` items of work, and raise the command's exit."""
        settings = self.settings
        trial = EarlyStop(journal, report.add, is_on=not self.keeps_going and count > TRIAL_ROWS)

        async def feed(url: str) -> None:
            report.start()
            capacity = EnqueueSettings.of(settings).capacity
            feeder = Feeder(
                url, capacity, trial.watch(work), count, trial, report.hear, self.window_bytes, on_retry=report.retry
            )
            watching = progress.watch(url, lambda: report.heard, lambda: feeder.oldest_job_id, report.say)
            await until_one_ends(feeder.run(), trial.has_failed.wait(), watching)

        interrupts = Interrupts()
        with report:
            try:
                if count and settings.redis_url:
                    self._check_shared(report, journal.noun)
                    interrupts.run(feed(settings.redis_url))
                elif count:
                    has_own_model = bool(self.local_model) and not settings.servers
                    interrupts.run(run_privately(settings, self.concurrency, feed, local_model=has_own_model))
                if trial.has_failed.is_set():
                    self._withdraw(trial)
                    raise _stopped_by(trial)
                trial.close()
                finish()
            except KeyboardInterrupt:
                report.summarize(is_stopped=True)
                if settings.redis_url:
                    report.say(f"The workers go on with the queued {journal.noun}s, and a resume collects them.")
                raise typer.Exit(INTERRUPTED) from None
            report.summarize()
        raise typer.Exit(1 if journal.failed else 0)

    def _withdraw(self, trial: EarlyStop) -> None:
        """Take the batch's jobs out of a shared Redis, where they would go on failing and a resume would find them."""
        if url := self.settings.redis_url:
            with translated_errors(url), connect(url) as client:
                controls.revoke(client, trial.job_ids, reason="withdrawn")
                demand.note_unread_rows(trial.run_id, 0, 0).run(client)
            self.forget(trial.job_ids)

    def _check_shared(self, report: ProgressDisplay, noun: str) -> None:
        url = self.settings.shared_redis_url
        check_redis(url)
        if self.has_server_flag:
            report.say(f"--server is not used: the workers on {public_url(url)} call their own servers.")
        with translated_errors(url), connect(url) as client:
            if not demand.count_jobs(DEFAULT_QUEUE).run(client).workers:
                report.say(
                    f"No worker is running on {public_url(url)}. The {noun}s wait until `forebay worker` starts."
                )


def _stopped_by(trial: EarlyStop) -> InputError:
    error, nouns = trial.failures[0]["error"], f"{trial.noun}s"
    return InputError(
        harmless(
            f"Stopped, since the first {nouns} all failed alike ({error['code']}): {error['message'][:500]}\n"
            "None of them is recorded. Mend the cause and run the command again, or pass --keep-going to try all.",
            sys.stderr.encoding,
        )
    )
