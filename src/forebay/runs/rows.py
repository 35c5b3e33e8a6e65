"""One run of rows, from its input and its flags to its results. `forebay run` and `forebay.run` both are this."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path, PurePosixPath

from forebay.batch.output import Output
from forebay.batch.remote_output import output_at
from forebay.batch.rows.audio_folder import AudioFolder, is_recording
from forebay.batch.rows.prepared import PreparedInput
from forebay.batch.rows.reruns import Carried, earlier_path
from forebay.batch.rows.results import RowJournal
from forebay.batch.rows.run import RowBatch
from forebay.batch.rows.summary import narrowed_to, summarize_input
from forebay.batch.templates.condition import Condition
from forebay.batch.tracking import BatchTerms
from forebay.documents.decoders import require_decoders
from forebay.errors import ConfigurationError, InputError
from forebay.files.remote import shown
from forebay.files.shards import find_shards, is_folder
from forebay.files.source import Copies
from forebay.humanize import counted
from forebay.local.stack import PrivateStack
from forebay.messages.parse import EnqueueSettings
from forebay.queue.connection import Redis
from forebay.runs.flags import RunFlags
from forebay.runs.progress import Display, ProgressDisplay
from forebay.runs.runner import Planning, Runner
from forebay.runs.wording import reworded_errors
from forebay.settings import Settings
from forebay.settings.loading import cache_folder
from forebay.tables.joined import JoinedTable
from forebay.tables.records import Input, Layout

Source = Sequence[str] | Callable[[Layout], Input]
"""Paths, patterns and URLs, or a function that opens a table in memory."""


class RowRun(ExitStack):
    """Holds the input and the output open until its block ends. `read` comes first, and then `answer`."""

    output: Output | None = None
    was_done = False
    """Whether the journal had every row already."""

    def __init__(self, flags: RunFlags, settings: Settings, display: Display) -> None:
        super().__init__()
        self.flags, self.settings, self.display = flags, settings, display
        self._terms = BatchTerms(flags.name, flags.tenant, flags.lane, flags.deadline)

    def runner(self, stack: PrivateStack | None, *, has_server_flag: bool, is_a_command: bool = True) -> Runner:
        flags = self.flags
        return Runner(
            self.settings,
            stack,
            flags.concurrency,
            has_server_flag,
            flags.local_model,
            keeps_going=flags.keep_going,
            terms=self._terms,
            detaches=flags.detach,
            is_a_command=is_a_command,
        )

    def read(self, source: Source, output: str | None, *, writes: bool = True) -> None:
        """Read the whole input once, and so find all that would stop the run before anything is sent."""
        flags, copies = self.flags, self.enter_context(closing(Copies()))
        audio = None if callable(source) else self._recordings_at(source, output)
        options = flags.row_options(
            self.settings.model, recording=audio and audio.recording, has_ids=not callable(source)
        )
        if options.images:
            require_decoders()
        where = Condition(flags.where) if isinstance(flags.where, str) else flags.where
        condition = where if isinstance(where, Condition) else None
        layout = flags.layout(options, condition)
        shards = [] if audio or callable(source) else find_shards(source, output)
        if output is not None and writes:
            self.write_to(output)
        whole = audio or (source(layout) if callable(source) else JoinedTable(shards, layout, copies))
        rows = PreparedInput(whole, options.images)
        summary = summarize_input(rows, options, flags.limit, condition)
        if where or flags.function:
            rows.prepare(where, flags.function, options, summary.types, copies)
            summary = narrowed_to(rows, summary, options, flags.limit)
            if not (summary.count or rows.may_be_empty):
                raise InputError(f"--where chooses no row of {rows.name}")
        self.rows, self.options, self.summary = rows, options, summary

    def write_to(self, location: str) -> None:
        self.output = output_at(location)
        self.enter_context(reworded_errors(self.output.reworded))
        self.enter_context(self.output.opened())
        self.display = self.display.also(self.output.reworded)

    def answer(
        self, runner: Runner, journal_path: Path, then: Callable[[RowBatch], None] = lambda _: None
    ) -> RowJournal:
        """Answer the rows that the journal does not have, write the output if there is one, and call `then`."""
        flags, output, summary = self.flags, self.output, self.summary
        if output:
            output.check_room(summary.count)
        sizer = EnqueueSettings.of(self.settings).sizer
        with RowJournal(journal_path, summary.digest, takes_other_digests=True) as journal:
            batch = RowBatch(self.rows, self.options, summary, journal, sizer, runner.forget)
            if journal.has_other_digests:
                runner.check_may_change(journal)
            self._say_what_is_kept(journal, batch.take_up(retries_failed=flags.retry_failed))
            # Rows that failed among others that were answered are likely to fail alike again.
            runner.keeps_going |= flags.retry_failed and journal.answered > 0
            self.was_done = not batch.unrecorded

            def finish() -> None:
                journal.settle()
                if output:
                    batch.finish(output, flags.as_, ordered=flags.ordered, keeps_columns=flags.keep_columns)
                then(batch)

            report = ProgressDisplay(
                journal, journal.done + batch.unrecorded, output.name if output else None, self.display
            )
            planning = Planning(batch.restore, partial(_cache_for, batch, self.settings) if flags.cache else None)
            with closing(batch.work()) as work:
                runner.run(journal, work, batch.unrecorded, report, output, finish, planning)
        return journal

    def _recordings_at(self, locations: Sequence[str], output: str | None) -> AudioFolder | None:
        """Return the input as recordings, if it is one, or a folder that has some."""
        named = [each for each in locations if is_recording(PurePosixPath(shown(each)))]
        if named and (len(locations) > 1 or "*" in named[0]):
            raise InputError(f"{shown(named[0])} is audio. Name one recording, or the folder that has them all.")
        if not (named or (len(locations) == 1 and is_folder(locations[0]))):
            return None
        audio = AudioFolder(locations[0], output)
        if not audio.folder.files:
            return None
        if self.flags.is_for_a_table:
            raise ConfigurationError(
                "Of the flags that shape a request, audio takes --temperature, --top-p, --seed and --set. "
                "For tables that lie beside recordings, name them or give a pattern."
            )
        if audio.folder.others_in_words:
            self.display.say(f"These files are not audio, and are left out: {audio.folder.others_in_words}.")
        return audio

    def _say_what_is_kept(self, journal: RowJournal, carried: Carried | None) -> None:
        say = self.display.say
        if carried:
            say(f"The input has changed since the last run, and {counted(carried.kept, 'result')} can be kept.")
        if carried and carried.set_aside:
            answers = counted(carried.set_aside, "answer")
            say(f"Moved to {earlier_path(journal)}, since no row asks for it now: {answers}.")


def _cache_for(batch: RowBatch, settings: Settings, client: Redis, tenant: str) -> AbstractContextManager[None]:
    from forebay.batch.rows.cache import ReplyCache
    from forebay.batch.rows.served_models import served_models

    path = cache_folder() / "replies-1.sqlite"
    return batch.using(ReplyCache(path, settings.cache_bytes, tenant, served_models(client, settings)))
