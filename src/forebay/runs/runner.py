"""What every run shares: finding workers, feeding them, and stopping cleanly."""

import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from forebay.batch import handover
from forebay.batch.early_stop import TRIAL_ROWS, EarlyStop
from forebay.batch.feeder import WINDOW_BYTES, Feeder, Pacing
from forebay.batch.handover import Items
from forebay.batch.items import Work
from forebay.batch.journal import Journal
from forebay.batch.link import QueueLink
from forebay.batch.output import Output
from forebay.batch.plan.plan import Plan, Restore
from forebay.batch.plan.spool import Room
from forebay.batch.remote_store import require_gateway
from forebay.batch.tracking import BatchTerms, TrackedBatch, check_may_change
from forebay.errors import ConfigurationError, InputError, QueueError, RedisUnreachable
from forebay.humanize import counted
from forebay.local.stack import PrivateStack
from forebay.messages.parse import EnqueueSettings
from forebay.queue import producer
from forebay.queue.admin import demand
from forebay.queue.admin.tenants import doubt_about
from forebay.queue.batches.controls import stop_jobs
from forebay.queue.batches.failures import FailureTally
from forebay.queue.connection import REDIS_ERRORS, Redis, check_redis, connect, translated_errors
from forebay.queue.outages import wait_for_redis_blocking
from forebay.queue.records import DEFAULT_QUEUE
from forebay.runs import progress
from forebay.runs.calling_thread import CallingThread
from forebay.runs.commands import remember_command
from forebay.runs.interrupts import Interrupts
from forebay.runs.progress import ProgressDisplay
from forebay.runs.watching import follow, progress_line
from forebay.settings import Settings
from forebay.settings.redis_url import public_url
from forebay.terminal import harmless

T = TypeVar("T")

_IDS_A_CALL = 500


class Detached(Exception):
    """The batch has been handed to a gateway."""

    def __init__(self, batch_id: str) -> None:
        super().__init__(batch_id)
        self.batch_id = batch_id


class Cancelled(QueueError):
    """The batch was cancelled from outside, and the run has said so."""


class Planning(NamedTuple):
    """What it takes to plan a command's rows."""

    restore: Restore
    open_cache: Callable[[Redis, str], AbstractContextManager[None]] | None
    """Is given the batch's tenant, once that is known."""


@dataclass
class Runner:
    settings: Settings
    stack: PrivateStack | None
    """What stands in if there is no shared Redis."""
    concurrency: int
    has_server_flag: bool
    local_model: bool | None = None
    """This is None for a command that has no such flag."""
    window_bytes: int = WINDOW_BYTES
    keeps_going: bool = False
    """Whether to go on when the first rows all fail alike."""
    terms: BatchTerms = field(default_factory=BatchTerms)
    detaches: bool = False
    is_a_command: bool = True
    """Whether the process is the run's own. If it is not, its signals and its event loop are left alone."""

    def __post_init__(self) -> None:
        if self.detaches and not self.settings.redis_url:
            raise ConfigurationError(
                "--detach hands the batch to a gateway, so it needs the Redis of one. Pass --redis-url, "
                "which for `forebay serve` is redis://localhost:6379/0."
            )
        if not (self.settings.redis_url or self.settings.servers or self.local_model):
            other = "" if self.local_model is None else ", or --local-model to try a small one"
            raise ConfigurationError(f"No inference server is set. Pass --server URL{other}.")
        if self.local_model and self.settings.redis_url:
            raise ConfigurationError("--local-model needs a private Redis, so redis_url has to be unset")

    def check_may_change(self, journal: Journal) -> None:
        if url := self.settings.redis_url:
            with _connected(url) as client:
                check_may_change(client, journal)

    def forget(self, job_ids: Iterable[str]) -> None:
        """Remove these jobs' outcomes from Redis, where a crash may have left them for the next try to find."""
        if url := self.settings.redis_url or (self.stack and self.stack.redis_url):
            ids = iter(job_ids)
            # A private Redis that has died has nothing left to find.
            with suppress(*[RedisUnreachable] * (self.stack is not None)), _connected(url) as client:
                while some := list(islice(ids, _IDS_A_CALL)):
                    producer.forget(some).run(client)

    def run(
        self,
        journal: Journal,
        work: Items,
        count: int,
        report: ProgressDisplay,
        output: Output | None,
        finish: Callable[[], None],
        planning: Planning | None = None,
    ) -> None:
        """Do the `count` items of work. It may raise KeyboardInterrupt, Detached or Cancelled, after saying so."""
        run = _Run(self, journal, report, count, planning)
        with report, run.resources:
            try:
                with output.backed_up() if output else nullcontext():
                    if self.settings.redis_url:
                        run.on_shared_redis(self.settings.redis_url, work)
                    elif count and self.stack:
                        run.privately(self.stack, work)
                    finish()
            except KeyboardInterrupt:
                if not run.is_following:
                    report.summarize(is_stopped=True)
                raise
            report.summarize()


class _DrivenPacing(Pacing):
    def __init__(self, window_bytes: int, driver: Interrupts | CallingThread) -> None:
        super().__init__(window_bytes)
        self._driver = driver

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return self._driver.call(work)


class _Run:
    """One start of a command. It returns once the journal has every row, and otherwise raises."""

    def __init__(
        self, runner: Runner, journal: Journal, report: ProgressDisplay, count: int, planning: Planning | None
    ) -> None:
        self.resources = ExitStack()
        self._planning = planning
        self._runner = runner
        self._journal = journal
        self._report = report
        self._count = count
        self._batch = TrackedBatch(
            runner.terms, journal, report.total, (report.output or "forebay.run").rpartition("/")[2]
        )
        self._trial = EarlyStop(journal, report.add, is_on=not runner.keeps_going and count > TRIAL_ROWS)
        self._driver = Interrupts() if runner.is_a_command else CallingThread()
        self.is_following = False

    def privately(self, stack: PrivateStack, work: Items) -> None:
        runner = self._runner
        has_own_model = bool(runner.local_model) and not runner.settings.servers
        url = stack.start(runner.settings, runner.concurrency, local_model=has_own_model)
        with _connected(url) as client:
            self._open(client)
            with self._leaving_at_an_error(client):
                self._feed(url, work, stack.watch)
            with suppress(*REDIS_ERRORS):
                self._batch.call("fail" if self._trial.has_failed.is_set() else "end").run(client)
        if self._trial.has_failed.is_set():
            # Or its other rows would go on failing, and the next run would find them.
            stack.stop_worker()
            raise _stopped_by(self._trial)
        self._trial.close()

    def on_shared_redis(self, url: str, work: Items) -> None:
        if not self._count:
            # All is in the journal, so the output is written whether or not Redis answers.
            with suppress(RedisUnreachable), _connected(url) as client:
                self._close_what_is_left(client)
            return
        check_redis(url)
        with _connected(url) as client, ExitStack() as stack:
            earlier, tenant = self._batch.find_earlier(client), self._runner.terms.tenant
            if tenant and (doubt := doubt_about(client, tenant)):
                self._report.say(f"{doubt} The batch is its first work.")
            collects, detaches = earlier and handover.has_results(client, earlier.id), self._runner.detaches
            if earlier and collects:
                was_stopped = earlier.feeder == "gateway" and self._follow(client, earlier.id)
                require_gateway(client, "The results are in a gateway's store")
                work = stack.enter_context(handover.collecting(client, earlier.id, work))
                self._trial.close()
                self._report.is_collecting = True
                if was_stopped:
                    self._collect_only(client, earlier.id, work)
                # Only rows that the gateway never had are handed over, as after a trial with --limit.
                detaches &= self._report.total > earlier["total"]
            elif detaches:
                require_gateway(client, "--detach hands the batch to a gateway")
            self._open(client, has_results_elsewhere=bool(collects))
            if detaches or not collects:
                self._say_what_is_missing(client, url)
            if detaches:
                self._detach(client, work)
            with self._leaving_at_an_error(client):
                self._feed(url, work)
            self._end(client)

    def _open(self, client: Redis, *, has_results_elsewhere: bool = False) -> None:
        self._batch.open(client, has_results_elsewhere=has_results_elsewhere)
        if self._planning and self._planning.open_cache:
            with self._leaving_at_an_error(client):
                self.resources.enter_context(self._planning.open_cache(client, self._batch.fed.tenant))

    def _planned(self, items: Items) -> Work:
        if not self._planning:
            return Work(items)
        plan = Plan(items, self._planning.restore, EnqueueSettings.of(self._runner.settings).sizer, Room.on_disk())
        self._report.planned = plan.totals
        return plan

    def _feed(self, url: str, work: Items, *beside: Callable[[], Coroutine[Any, Any, None]]) -> None:
        report, trial, runner = self._report, self._trial, self._runner

        async def feed(planned: Work) -> None:
            link = QueueLink(url, EnqueueSettings.of(runner.settings).capacity)
            pacing = _DrivenPacing(runner.window_bytes, self._driver)
            feeder = Feeder(link, self._batch.fed, planned, trial, pacing, report.hear, report.retry, trial.note_job)
            watching = progress.watch(url, lambda: report.heard, lambda: feeder.oldest_job_id, report.say)
            tracking = self._batch.keep_feeding(link, feeder, report.say)
            others = (start() for start in (report.keep_fresh, *beside))
            await link.while_listening(feeder.run(), tracking, trial.has_failed.wait(), watching, *others)

        report.start()
        with self._planned(trial.watch(work)) as planned:
            self._driver.run(feed(planned))

    @contextmanager
    def _leaving_at_an_error(self, client: Redis) -> Iterator[None]:
        """Hold the queued rows at once if the command ends early. If Redis is away, they are held within seconds."""
        try:
            yield
        except BaseException as error:
            with suppress(*REDIS_ERRORS):
                self._batch.call("leave").run(client)
            if isinstance(error, KeyboardInterrupt) and not self._runner.stack:
                nouns = f"{self._journal.noun}s"
                self._report.say(f"The queued {nouns} are held. To drop them: forebay batch cancel {self._batch.id}")
            raise

    def _end(self, client: Redis) -> None:
        batch, trial, journal = self._batch, self._trial, self._journal
        if trial.has_failed.is_set():
            failures = FailureTally()
            for result in trial.failures:
                failures.add(result["error"]["code"], journal.name_of(result), result["error"]["message"])
            batch.call("fail", failures=failures).run(client)
            # Or they would go on failing, and a resume would find them.
            stop_jobs(client)
            self._runner.forget(trial.job_ids)
            raise _stopped_by(trial)
        trial.close()
        is_whole = journal.done >= self._report.total or not batch.stop
        wait_for_redis_blocking(lambda: batch.call("end" if is_whole else "leave").run(client))
        self._remember(batch.id, has_failed_rows=bool(journal.failed) or not is_whole)
        if not is_whole:
            raise self._cancelled(batch.id)
        wait_for_redis_blocking(lambda: handover.take_back(client, batch.id))

    def _remember(self, batch_id: str, *, has_failed_rows: bool) -> None:
        if self._runner.is_a_command:
            remember_command(batch_id, has_failed_rows=has_failed_rows)

    def _cancelled(self, batch_id: str) -> Cancelled:
        self._report.say(f"The batch {batch_id} was cancelled.")
        self._report.summarize(is_stopped=True)
        return Cancelled(f"The batch {batch_id} was cancelled. The same command goes on with its other rows.")

    def _close_what_is_left(self, client: Redis) -> None:
        """End the batch of a start that died after its last row."""
        earlier = self._batch.find_earlier(client)
        if earlier and earlier.feeder == "command" and not earlier.has_ended and earlier["total"] <= self._journal.done:
            self._batch.open(client)
            self._end(client)

    def _detach(self, client: Redis, work: Items) -> None:
        batch = self._batch
        with self._leaving_at_an_error(client):
            rows = handover.hand_over(client, batch.id, work, self._journal, lambda: batch.call("feed").run(client))
        if rows:
            self._report.say(
                f"Handed {counted(rows, self._journal.noun)} to the gateway, as the batch below. The same command "
                f"follows it, and {f'writes {self._report.output}' if self._report.output else 'gives the results'}."
            )
            raise Detached(batch.id)

    def _follow(self, client: Redis, batch_id: str) -> bool:
        """Wait for the end of a batch that was handed over, and return whether it was stopped."""
        self._report.say(f"Following {batch_id}, which the gateway feeds. Ctrl-C leaves it running.")
        self._batch.id = batch_id
        self._batch.call("follow").run(client)
        try:
            ended = follow(
                client, batch_id, self._runner.settings, lambda report: self._report.say(progress_line(report))
            )
        except KeyboardInterrupt:
            self._report.say("The batch goes on, and the same command follows it again.")
            self.is_following = True
            raise
        return ended.state != "completed"

    def _collect_only(self, client: Redis, batch_id: str, work: Items) -> None:
        """Record the outcomes that a cancelled batch has, send nothing more, and raise Cancelled."""
        results = (item for item in work if isinstance(item, dict))
        while some := list(islice(results, _IDS_A_CALL)):
            self._journal.append(some)
            self._report.add(some)
        self._batch.open(client, has_results_elsewhere=True)
        self._batch.call("cancel").run(client)
        handover.take_back(client, batch_id)
        self._remember(batch_id, has_failed_rows=True)
        raise self._cancelled(batch_id)

    def _say_what_is_missing(self, client: Redis, url: str) -> None:
        say, noun = self._report.say, self._journal.noun
        if self._runner.has_server_flag:
            say(f"--server is not used: the workers on {public_url(url)} call their own servers.")
        if not demand.count_jobs(DEFAULT_QUEUE).run(client).workers:
            say(f"No worker is running on {public_url(url)}. The {noun}s wait until `forebay worker` starts.")


@contextmanager
def _connected(url: str) -> Iterator[Redis]:
    with translated_errors(url), connect(url) as client:
        yield client


def _stopped_by(trial: EarlyStop) -> InputError:
    error, nouns = trial.failures[0]["error"], f"{trial.noun}s"
    return InputError(
        harmless(
            f"Stopped, since the first {nouns} all failed alike ({error['code']}): {error['message'][:500]}\n"
            "None of them is recorded. Mend the cause and run the command again, or pass --keep-going to try all.",
            sys.stderr.encoding,
        )
    )
