"""Shows how a batch is getting on: a progress bar, notices, the cause of a stall, and a summary."""

import asyncio
import logging
import os
import re
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from forebay import strict_json
from forebay.batch.journal import Journal, Result
from forebay.batch.plan.plan import Totals
from forebay.queue.admin.explain import explain
from forebay.queue.admin.status import read_status
from forebay.queue.connection import REDIS_ERRORS, Redis, connect
from forebay.runs.notebook import NotebookBar
from forebay.terminal import harmless, note

_RATE_SECONDS = 30
_PLAIN_LINE_SECONDS, _NOTEBOOK_SECONDS = 10, 0.5
_SHOWN_FAILURES = 3

_CHECK_SECONDS = 3
_SLOW_CHECKS = 10
"""A full or busy server is reported only after this many checks, since an answer may well take that long."""
_ORDINARY = ("stock", "slots")


@dataclass(frozen=True)
class Display:
    """How a run speaks to whoever has started it."""

    reworded: Callable[[str], str] = str
    shows_answers: bool = False
    shows_progress: bool = True
    """Without this there is no bar, and a summary only if something has failed."""

    def say(self, text: str) -> None:
        note(self.reworded(text))

    def also(self, reworded: Callable[[str], str]) -> "Display":
        return replace(self, reworded=lambda text: self.reworded(reworded(text)))


class ProgressDisplay(logging.Handler):
    """Writes to standard error or to the notebook, and takes over the log so that a notice does not tear the bar."""

    def __init__(self, journal: Journal, total: int, output: str | None, display: Display) -> None:
        super().__init__(logging.WARNING)
        self._journal = journal
        self.total = total
        self.output = output
        self._nouns = f"{journal.noun}s"
        self._display = display
        self._console = Console(stderr=True, soft_wrap=True, force_jupyter=False)
        self._notebook = NotebookBar.if_in_a_notebook() if display.shows_progress else None
        self._prints_status = display.shows_progress and not (self._notebook or self._console.is_terminal)
        self._earlier = self._done
        self._tokens = self._prompt_tokens = 0
        self._cached_tokens: int | None = None
        self.planned = Totals()
        self._shown_failures: Counter[str] = Counter()
        self._shown_retries: set[str] = set()
        self.heard = 0
        self.is_collecting = False
        """Whether the answers come from a gateway's store, so that their speed says nothing."""
        self._started_at = self._printed_at = time.monotonic()
        self._samples: deque[tuple[float, int, int]] = deque([(self._started_at, self._done, 0)])
        self._live = Live(console=self._console, get_renderable=self._bar, redirect_stdout=sys.stdout.isatty())

    def __enter__(self) -> Self:
        logging.getLogger().addHandler(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._live.stop()
        logging.getLogger().removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def say(self, text: str) -> None:
        text = harmless(self._display.reworded(text), self._console.encoding)
        if self._notebook:
            # A notebook shows standard error in red.
            print(text, flush=True)
        else:
            self._console.print(Text(text))

    def start(self) -> None:
        if self._earlier:
            where = f"in {self._journal.path}" if self.output else "done"
            self.say(f"Resuming: {self._earlier:,} of {self.total:,} {self._nouns} are already {where}.")
        self._started_at = self._printed_at = time.monotonic()
        self._samples[0] = (self._started_at, self._done, 0)
        if self._notebook:
            self._notebook.show(self._done, self.total, self._status())
        elif self._console.is_terminal and self._display.shows_progress:
            self._live.start()

    def hear(self, results: Sequence[Result]) -> None:
        """Show the first failure of each kind as it ends, which may be before it is recorded."""
        self.heard += len(results)
        for result in results:
            if error := result["error"]:
                shown = self._shown_failures
                if not shown[error["code"]] or shown.total() < _SHOWN_FAILURES:
                    shown[error["code"]] += 1
                    name = self._journal.name_of(result)[:80]
                    self.say(f"{self._journal.noun.capitalize()} {name!r}: {error['message'][:400]}")
        self._sample()

    def retry(self, error: dict[str, str]) -> None:
        """Show the first error of each kind that leads to a retry, since its row would report it only later."""
        if error["code"] not in self._shown_retries:
            self._shown_retries.add(error["code"])
            self.say(f"A request failed, and is tried again ({error['code']}): {error['message'][:400]}")

    def add(self, results: Sequence[Result]) -> None:
        """Take results that have been recorded."""
        for result in results:
            if result["error"] is None:
                self._tokens += self._journal.tokens_of(result)
                prompt, cached = self._journal.prompt_tokens_of(result)
                self._prompt_tokens += prompt
                if cached is not None:
                    self._cached_tokens = (self._cached_tokens or 0) + cached
            if self._display.shows_answers:
                _show(result)

    def _sample(self) -> None:
        now = time.monotonic()
        if now - self._samples[-1][0] >= 1:
            self._samples.append((now, self._done, self._tokens))
            while len(self._samples) > 2 and self._samples[1][0] < now - _RATE_SECONDS:
                self._samples.popleft()
        # A log file gets a line now and then in place of the bar.
        if self._prints_status and now - self._printed_at >= _PLAIN_LINE_SECONDS:
            self._printed_at = now
            self.say(self._status())

    async def keep_fresh(self) -> None:
        """Draw a notebook's bar again and again, as a terminal's does by itself. It never returns."""
        while self._notebook:
            await asyncio.sleep(_NOTEBOOK_SECONDS)
            self._notebook.show(self._done, self.total, self._status())
        await asyncio.Future()

    def summarize(self, *, is_stopped: bool = False) -> None:
        self._live.stop()
        journal, has_run = self._journal, self._done > self._earlier
        if self._notebook and has_run:
            self._notebook.show(self._done, self.total, self._status())
        elif self._prints_status and has_run and not self.is_collecting:
            self.say(self._status())
        if not self._display.shows_progress and has_run and not (journal.failed or is_stopped):
            return
        counts = f"{journal.answered:,} answered, {journal.failed:,} failed"
        where = f" Results are in {self.output}." if self.output else ""
        if is_stopped:
            self.say(f"Stopped at {self._done:,} of {self.total:,} {self._nouns}: {counts}. The same command resumes.")
        elif self._done == self._earlier:
            self.say(f"Nothing is left to run: {counts}.{where}")
        else:
            seconds = time.monotonic() - self._started_at
            speed = f"{self._pace((self._done - self._earlier) / seconds)}, {self._tokens / seconds:,.0f} tokens/s"
            done = "Collected" if self.is_collecting else f"Done in {seconds:,.1f} s ({speed})"
            self.say(f"{done}: {counts}.{where}")
        for remark in (*self._cache_remarks(), *journal.remarks()):
            self.say(remark)
        if journal.failed and not is_stopped:
            self.say(f"The same command with --retry-failed runs the failed {self._nouns} again.")

    def _cache_remarks(self) -> Iterator[str]:
        if self._cached_tokens or (self._cached_tokens == 0 and self._prompt_tokens and self.planned.shared_tokens):
            share = (self._cached_tokens or 0) / self._prompt_tokens
            yield f"{share:.0%} of {self._prompt_tokens:,} prompt tokens came from the servers' cache."
        elif self._prompt_tokens and self.planned.shared_tokens:
            yield (
                f"About {self.planned.shared_share:.0%} of the prompt tokens could come from the "
                "servers' cache. vLLM says how many did if it has --enable-prompt-tokens-details."
            )

    @property
    def _done(self) -> int:
        return self._journal.done

    def _status(self) -> str:
        """Return the status line. Its rates are over the last half minute, so the time left follows the present
        speed."""
        since, done, tokens = self._samples[0]
        seconds = max(time.monotonic() - since, 1e-3)
        rate = (self._done - done) / seconds
        left = timedelta(seconds=round((self.total - self._done) / rate)) if rate else "-:--:--"
        failed = f", {self._journal.failed:,} failed" if self._journal.failed else ""
        speed = f"{self._pace(rate)}  {(self._tokens - tokens) / seconds:,.0f} tokens/s"
        return f"{self._done:,}/{self.total:,} {self._nouns}{failed}  {speed}  {left} left"

    def _pace(self, rate: float) -> str:
        return f"{rate * 60:,.1f} {self._nouns}/min" if 0 < rate < 1 else f"{rate:,.1f} {self._nouns}/s"

    def _bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_column()
        row.add_column(no_wrap=True)
        row.add_row(ProgressBar(self.total, self._done, width=20), Text(self._status()))
        return row


def _show(result: Result) -> None:
    answer = f"(failed) {result['error']['message']}" if result["error"] else result["answer"]
    answer = answer or result.get("tool_calls", answer)
    text = answer if isinstance(answer, str) else strict_json.dumps(answer)
    try:
        print(harmless(f"{result['custom_id']}: {text}", sys.stdout.encoding), flush=True)
    except BrokenPipeError:
        # Whoever read the answers, `head` perhaps, has gone. The run is for the output file, and goes on.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


async def watch(
    redis_url: str, progress: Callable[[], int], oldest_job_id: Callable[[], str | None], say: Callable[[str], None]
) -> None:
    """Report each new cause while `progress` stands still. It never returns."""
    told: set[str] = set()
    done, checks = progress(), 0
    with connect(redis_url) as client:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            checks, done = checks + 1 if progress() == done else 0, progress()
            if not checks:
                told &= {"slow"}
            elif job_id := oldest_job_id():
                # The feeder says when Redis is away.
                with suppress(*REDIS_ERRORS):
                    causes = await asyncio.to_thread(_causes, client, job_id, is_long=checks >= _SLOW_CHECKS)
                    if news := [text for cause, text in causes.items() if cause not in told]:
                        say(f"Nothing has ended for {checks * _CHECK_SECONDS} s. {' '.join(news)}")
                    told |= causes.keys()


def _causes(client: Redis, job_id: str, *, is_long: bool) -> dict[str, str]:
    found = explain(client, job_id)
    causes: dict[str, str] = {
        reason.cause: _in_a_batch(reason.text) for reason in found.reasons if reason.cause not in _ORDINARY
    }
    for server in read_status(client).servers:
        if server.problem:
            causes[server.url] = f"{server.url}: {' '.join(server.problem.split()).rstrip('.')}."
    return causes or ({"slow": "The oldest job waits for a server's answer, or for room there."} if is_long else {})


def _in_a_batch(reason: str) -> str:
    """Reword what `forebay why` says of one job. The servers' problems follow here, so it need not point to them."""
    named = re.sub(r"^It(s)? ", lambda found: "The oldest job's " if found[1] else "The oldest job ", reason)
    return named.removesuffix(" `forebay status` shows each.")
