"""`forebay.run`, which is `forebay run` for a Python program."""

import difflib
import hashlib
import inspect
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from forebay.batch.output import Output
from forebay.batch.rows.columns import ResultColumns
from forebay.batch.rows.run import RowBatch
from forebay.errors import ConfigurationError, InputError
from forebay.files.atomic import atomic_write
from forebay.files.remote import is_url, local_path, shown
from forebay.frames.kinds import Frame
from forebay.frames.rows import FrameRows
from forebay.local.kept_stacks import kept_stack
from forebay.protocol.requests import ChatRequest
from forebay.runs.call_journals import begin_reading, call_with_an_output, end_with_no_rows, journal_of_a_call
from forebay.runs.dry_run import preview
from forebay.runs.flags import Format, RunFlags
from forebay.runs.frame_result import table_of_results
from forebay.runs.progress import Display
from forebay.runs.rows import RowRun, Source
from forebay.runs.runner import Detached, Runner
from forebay.runs.wording import for_python, reworded_errors
from forebay.settings import Settings, load_client_settings
from forebay.system.limits import as_a_guest
from forebay.tables.results import ANSWER

Location = str | os.PathLike[str]


def run(
    table: Any,
    template: Location | Callable[[dict[str, Any]], Any] | None = None,
    *,
    schema: Any = None,
    system: Location | None = None,
    server: str | Sequence[str] | None = None,
    model: str | None = None,
    redis_url: str | None = None,
    output: Location | None = None,
    as_: str | None = None,
    where: str | Callable[[dict[str, Any]], Any] | None = None,
    limit: int | None = None,
    image: str | Sequence[str] | None = None,
    max_pixels: int = 2_000_000,
    n: int | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,  # noqa: A002
    attempts: int = 3,
    embed: bool = False,
    truncate: bool = False,
    cache: bool = False,
    dry_run: bool = False,
    show: bool = False,
    progress: bool = True,
    ordered: bool = True,
    keep_columns: bool = True,
    retry_failed: bool = False,
    keep_going: bool = False,
    name: str | None = None,
    tenant: str | None = None,
    lane: str | None = None,
    deadline: str | datetime | timedelta | None = None,
    detach: bool = False,
    concurrency: int = 256,
    local_model: bool = False,
    id_column: str | None = None,
    format: Format | None = None,  # noqa: A002
    encoding: str | None = None,
    sheet: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    quotes: bool | None = None,
    short_rows: bool = False,
    **settings: Any,
) -> Any:
    """Answer each row of a table, and return a table of the same kind with the answers and an `error` column.

    `table` is a pandas or Polars DataFrame, an Arrow table, a Hugging Face dataset, a list of dicts, or paths.
    `template` is Jinja, as in "Sum up: {{ review }}", or a function from a row to its request. The keywords are the
    flags of `forebay run`, and any others are settings.

    After an interrupt or a crash the same call resumes. After it has finished, the same call asks again, unless it
    names an `output` in which the results are kept. With `dry_run` it returns the requests, and with `detach` the
    batch's id.
    """
    given = dict(locals())
    given |= {name: [value] for name in ("stop", "image") if isinstance(value := given[name], str)}
    if isinstance(deadline, datetime | timedelta):
        given["deadline"] = deadline.isoformat() if isinstance(deadline, datetime) else f"{deadline.total_seconds()}s"
    with reworded_errors(_in_python), as_a_guest():
        _check_keywords(settings)
        loaded = load_client_settings(**{"servers": server, **settings}, redis_url=redis_url, model=model)
        display = Display(_in_python, shows_answers=show, shows_progress=progress)
        with RowRun(RunFlags.of(given), loaded, display) as rows:
            call = _Call(rows, table, None if output is None else os.fspath(output))
            return call.requests() if dry_run else call.results(has_server=bool(server))


_KEYWORDS = {name: each for name, each in inspect.signature(run).parameters.items() if name != "settings"}
_in_python = for_python(
    [name for name, each in _KEYWORDS.items() if isinstance(each.default, bool) or name == "quotes"],
    [name for name, each in _KEYWORDS.items() if not (isinstance(each.default, bool) or name == "quotes")],
)


class _Call:
    def __init__(self, rows: RowRun, table: Any, output: str | None) -> None:
        self._rows, self._output = rows, output
        self._locations = _locations_in(table)
        self._frame = None if self._locations else Frame.of(table)
        self._result: Any = None

    def requests(self) -> list[dict[str, Any]]:
        lines: list[dict[str, Any]] = []
        self._rows.read(self._source, self._output, writes=False)
        preview(self._rows, lines.append)
        return lines

    def results(self, *, has_server: bool) -> Any:
        rows, settings = self._rows, self._rows.settings
        runner = rows.runner(None, has_server_flag=has_server, is_a_command=False)
        runner.stack = None if settings.redis_url else rows.enter_context(kept_stack(settings))
        begin_reading()
        rows.read(self._source, self._output)
        try:
            if not rows.summary.count:
                self._make_table(None)
                end_with_no_rows()
                if rows.output:
                    rows.display.say(f"There is no row to run, so nothing is written to {rows.output.name}.")
            elif rows.output:
                with call_with_an_output(str(rows.output.journal_path.absolute())):
                    rows.answer(runner, rows.output.journal_path, self._make_table)
                if rows.was_done:
                    rows.display.say(
                        f"These are the earlier answers in {rows.output.name}. For new ones, choose another."
                    )
            else:
                self._answer_with_no_output(runner)
        except Detached as detached:
            return detached.batch_id
        if self._frame:
            return self._result
        assert self._output is not None
        return self._output if is_url(self._output) else local_path(self._output)

    @property
    def _source(self) -> Source:
        if self._frame is None:
            return self._locations
        return partial(FrameRows, self._frame, are_requests=self._rows.flags.template is None)

    def _answer_with_no_output(self, runner: Runner) -> None:
        rows = self._rows
        with journal_of_a_call(_key_of(rows), retries_failed=rows.flags.retry_failed, say=rows.display.say) as path:
            rows.answer(runner, path, self._make_table if self._frame else self._write_a_new_file)

    def _make_table(self, batch: RowBatch | None) -> None:
        rows, flags = self._rows, self._rows.flags
        if self._frame:
            own = ResultColumns(
                flags.as_ or ANSWER, rows.options.schema, batch.journal.optional_fields if batch else ()
            )
            say = rows.display.say
            self._result = table_of_results(self._frame, batch, own, keeps_columns=flags.keep_columns, say=say)

    def _write_a_new_file(self, batch: RowBatch) -> None:
        """Write the results of files that were given no output, with no journal beside them."""
        flags = self._rows.flags
        self._output = str(path := _new_name_for(self._locations[0], self._rows.rows.suffix))
        # It is made beside the journal, so that only a whole file comes into the user's folder.
        made = Output(batch.journal.path.with_name(f"result{path.suffix}"), batch.journal.path)
        made.path.unlink(missing_ok=True)
        batch.finish(made, flags.as_, ordered=True, keeps_columns=flags.keep_columns)
        with atomic_write(path) as file, (made.path if made.path.exists() else made.journal_path).open("rb") as whole:
            shutil.copyfileobj(whole, file)
        made.path.unlink(missing_ok=True)
        self._rows.display.say(f"The results are in {path}.")


def _locations_in(table: Any) -> list[str]:
    given = table if isinstance(table, list | tuple) else [table]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        return []
    locations = list(map(os.fspath, given))
    for each in locations if given is table else ():
        if re.search(r"\s", each) and not (is_url(each) or os.path.lexists(each)):
            raise InputError(f'There is no file {each[:80]!r}. For prompts, pass rows such as {{"prompt": text}}.')
    return locations


def _new_name_for(location: str, suffix: str) -> Path:
    """Return a name that no file has, beside a local file or folder, or else in the working folder."""
    is_here = not is_url(location) and local_path(location).exists()
    folder = local_path(location).resolve().parent if is_here else Path.cwd()
    stem = (local_path(location).resolve() if is_here else PurePosixPath(shown(location))).name.partition(".")[0]
    start = f"{stem}.answers" if re.fullmatch(r"[^*?\[]+", stem) else "all.answers"
    names = (f"{start}{f'-{number}' * (number > 1)}.{suffix}" for number in count(1))
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def _key_of(rows: RowRun) -> str:
    """Return what makes two calls the same: their requests, and where those go."""
    flags, settings = rows.flags, rows.settings
    where = settings.redis_url or sorted(server.url for server in settings.servers)
    parts = rows.summary.digest, rows.summary.count, rows.options.sampling.get("max_tokens"), flags.tenant, where
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _check_keywords(settings: Mapping[str, Any]) -> None:
    for name in settings.keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(name, [*_KEYWORDS, *Settings.model_fields], 1, 0.75)
        is_a_typo = close and name not in ChatRequest.model_fields
        advice = (
            f"Did you mean {close[0]}?" if is_a_typo else f"For a field of the request, pass set={{{name!r}: ...}}."
        )
        raise ConfigurationError(f"forebay.run has no keyword {name!r}. {advice}")
