"""Reads the results that a batch has so far as JSON Lines, from wherever its kind keeps them."""

import json
import math
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from forebay import strict_json
from forebay.batch.items import Outcome
from forebay.batch.journal import JOURNAL_STARTS
from forebay.batch.remote_store import PART_BYTES, ContentGone, Range
from forebay.errors import InputError
from forebay.queue import producer
from forebay.queue.batches.records import BatchRecord, read_batch
from forebay.queue.connection import Redis
from forebay.queue.scripts import ScriptCall, in_batches

OUTPUT, ERROR = "output", "error"
"""The two kinds of a gateway's results: the rows that have an answer, and those that have failed."""
_RANGES_A_CALL = 64
_ALL = range(2**62)
_FIRST_STEP_BYTES = 2**16

ReadRanges = Callable[[Sequence[Range]], bytes]


def stored_results(client: Redis, batch_id: str, read: ReadRanges, kinds: Iterable[str]) -> Iterator[bytes]:
    """Yield what a gateway has stored of a batch, in pieces that need not end with a line."""
    for kind in kinds:
        call = ScriptCall("list_results", {"id": batch_id, "kind": kind}, list)
        done, objects = 0, call.run(client)
        while True:
            try:
                for ranges in in_batches(_ranges(objects, done), _size_of, PART_BYTES, _RANGES_A_CALL):
                    piece = read(ranges)
                    done += len(piece)
                    yield piece
                break
            except ContentGone:
                # The batch may have ended meanwhile, and its segments are then one file with the same bytes.
                earlier, objects = objects, call.run(client)
                if objects == earlier or not objects:
                    raise


def mended_results(client: Redis, batch_id: str, read: ReadRanges) -> Iterator[bytes]:
    """Yield the answers of the batches that have run this one's failed rows with another prompt, and of theirs."""
    pending = [batch_id]
    while pending:
        if batch := read_batch(client, pending.pop(0)):
            pending += batch.mended_by
            if batch.id != batch_id:
                with suppress(ContentGone):
                    yield from lines_in(stored_results(client, batch.id, read, [OUTPUT]))


def latest_results(
    client: Redis, batch_id: str, read: ReadRanges, kind: str, before: int | None
) -> Iterator[tuple[int, bytes]]:
    """Yield the stored lines of one kind that start before that byte, last first, each with where it starts."""
    objects = ScriptCall("list_results", {"id": batch_id, "kind": kind}, list).run(client)
    size = sum(length for _, length in objects)
    end, rest, step = size if before is None else min(before, size), b"", _FIRST_STEP_BYTES
    while end:
        start = max(end - step, 0)
        piece = b"".join(map(read, in_batches(_ranges(objects, start, end), _size_of, PART_BYTES, _RANGES_A_CALL)))
        whole = piece + rest
        # `before` may lie inside a line, as when it is from before the rows were run again.
        if not (whole := whole[: whole.rfind(b"\n") + 1]):
            end, step = start, 2 * step
            continue
        rest, *lines = whole[:-1].split(b"\n")
        at = start + len(rest) + 1 + sum(len(line) + 1 for line in lines)
        for line in reversed(lines):
            yield (at := at - len(line) - 1), line
        end, step, rest = start, 2 * step, rest + b"\n"
    if rest:
        yield 0, rest


def lines_in(pieces: Iterable[bytes]) -> Iterator[bytes]:
    begun: list[bytes] = []
    for piece in pieces:
        *whole, rest = piece.split(b"\n")
        for line in whole:
            yield b"".join([*begun, line, b"\n"])
            begun = []
        begun.append(rest)


def job_results(
    client: Redis, batch_id: str, *, only_failed: bool, reword: Callable[[str], str] = str, rows: range = _ALL
) -> Iterator[bytes]:
    """Yield a line for each job of a `delay_many` that has ended and whose outcome is kept. Errors go by `reword`."""
    row = rows.start
    while ids := ScriptCall("list_rows", {"id": batch_id, "start": row}, producer.parse_words).run(client)[
        : rows.stop - row
    ]:
        latest = producer.find_retries(ids).run(client)
        found = producer.read_results(latest, tells_expiry=False).run(client)
        for job_id, stored in zip(ids, found, strict=False):
            outcome = stored and Outcome.of_stored(job_id, stored)
            if outcome and (outcome.error or not only_failed):
                error = outcome.error and outcome.error | {"message": reword(outcome.error["message"])}
                value = None if error else outcome.value
                line = {"batch": batch_id, "id": job_id, "row": row, "result": value, "error": error}
                yield strict_json.dumps(line).encode() + b"\n"
            row += 1


def journal_results(batch: BatchRecord, *, only_failed: bool) -> Iterator[bytes]:
    """Yield the whole lines of a command's journal, if this machine has it."""
    path, host = Path(batch.fact("path")), batch.fact("host")
    if host != socket.gethostname():
        raise InputError(f"The results of {batch.id} are in {path} on the machine {host}, and not in Redis")
    try:
        with path.open("rb") as file:
            for line in file:
                is_result = line.endswith(b"\n") and line.startswith(JOURNAL_STARTS)
                if is_result and (not only_failed or json.loads(line)["error"]):
                    yield _start_of(batch.id) + line[1:]
    except OSError as error:
        raise InputError(f"Cannot read the results of {batch.id} in {path}: {error.strerror}") from None
    except (ValueError, LookupError):
        raise InputError(f"{path} has a line that is no result of {batch.id}") from None


def is_download_of(batch_id: str, start: bytes) -> bool:
    """Return whether a file that starts so is an earlier download of the batch. No journal does."""
    return start.startswith((_start_of(batch_id), b'{"id": "%b-' % batch_id.replace("batch_", "batch_req_").encode()))


def _start_of(batch_id: str) -> bytes:
    return b'{"batch": "%b", ' % batch_id.encode()


def _ranges(objects: list[Any], first: int, end: float = math.inf) -> Iterator[Range]:
    """Yield the parts of the objects that have those bytes, counted through all of them."""
    for name, size in objects:
        stop = int(min(size, end))
        for start in range(first, stop, PART_BYTES):
            yield Range(name.decode(), start, min(start + PART_BYTES, stop))
        first, end = max(first - size, 0), end - size
        if end <= 0:
            return


def _size_of(part: Range) -> int:
    return part.end - part.start
