"""Reads a batch's rows, and hands them out as jobs in the order that costs the servers least. It changes no prompt.

A large batch is not waited for. After a moment the plan hands out the best of what it has read, and of that only
enough to keep the servers busy, until it has read the rest.
"""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from forebay.admission.sizes import Sizer
from forebay.batch.items import Ended, Fed, Request, RequestItem, Work, WorkItem
from forebay.batch.journal import SAVED_BY, Result
from forebay.batch.plan.order import PrefixOrder
from forebay.batch.plan.packs import PACK_CHARACTERS, PACK_ROWS, pack_kind
from forebay.batch.plan.shared_job import Member, SharedJob
from forebay.batch.plan.spool import Room, Spool
from forebay.batch.plan.twins import digest_of, is_repeatable
from forebay.files.scratch import scratch_table
from forebay.protocol.prefixes import BYTES_A_TOKEN, prefix_of
from forebay.protocol.routes import ROUTES

Restore = Callable[[list[Any], Request | None], RequestItem]
"""Makes an item again from its label and its request. A twin, which is never sent, gets no request."""

FIRST_ROWS = 20
"""The input's first rows are not put behind longer ones, since they show whether the batch can work at all."""
_PATIENCE_SECONDS = 1.0
_READING_SECONDS = 0.02
_LEAST_EARLY_ROWS, _MOST_EARLY_ROWS = 256, 2048
_PROMPT_TOKEN_WORK = 1 / 20
"""Reading a token takes about this share of the time that writing one does."""
_LONGEST_LIKELY_ANSWER = 4096
_USUAL_ANSWER = 256


@dataclass
class Totals:
    """What a plan has read so far."""

    rows: int = 0
    twins: int = 0
    jobs: int = 0
    tokens: int = 0
    """The estimated prompt tokens of the rows that are sent."""
    shared_tokens: int = 0
    """Those of them that an earlier row has too, and that can so come from a cache."""
    most_output: int = 0
    work: float = 0

    @property
    def shared_share(self) -> float:
        return self.shared_tokens / max(self.tokens, 1)


@dataclass
class _OpenPack:
    members: list[str]
    number: int
    characters: int = 0


class Plan(Work):
    """Holds a temporary file until its `with` block ends. One thread at a time may use it."""

    def __init__(self, items: Iterator[Ended], restore: Restore, sizer: Sizer, room: Room) -> None:
        super().__init__(items)
        self.totals = Totals()
        self._restore, self._sizer = restore, sizer
        self._stack = ExitStack()
        database = self._stack.enter_context(scratch_table())
        self._spool, self._order = Spool(database, room), PrefixOrder(database)
        self._stack.callback(self._spool.give_back)
        self._packs: dict[str, _OpenPack] = {}
        self._packs_block = 0
        self._unplanned: deque[WorkItem] = deque()
        self._is_draining, self._has_only_packs = False, True
        self._early_at: float | None = None
        self._rows_out = self._rows_ended = self._twins_ended = 0
        self._jobs_ended = self._work_ended = 0.0

    def __exit__(self, *exc_info: Any) -> None:
        self._stack.__exit__(*exc_info)

    @property
    def is_reading(self) -> bool:
        return not (self._is_read or self._is_draining or self._unplanned)

    @property
    def has_items(self) -> bool:
        if self._unplanned or not (self.is_reading and self._spool.jobs):
            return bool(self._unplanned or self._spool.jobs)
        # Packs go in the order of the input, so they gain nothing by waiting.
        is_due = self._has_only_packs or time.monotonic() >= (self._early_at or math.inf)
        return is_due and self._rows_out < min(_LEAST_EARLY_ROWS + self._rows_ended, _MOST_EARLY_ROWS)

    @property
    def jobs_a_row(self) -> float:
        totals = self.totals
        rows_left = totals.rows - self._rows_ended - self._twins_ended
        if not (rows_left > 0 and self._work_ended):
            return totals.jobs / totals.rows if totals.jobs else 1
        return max(totals.work - self._work_ended, 0) / rows_left / (self._work_ended / self._jobs_ended)

    @property
    def is_empty(self) -> bool:
        return self.is_reading and not self._spool.jobs

    def read(self, most_rows: float = math.inf) -> list[Result]:
        self._early_at = self._early_at or time.monotonic() + _PATIENCE_SECONDS
        results, stop_at = [], time.monotonic() + _READING_SECONDS
        while self.is_reading and time.monotonic() < stop_at and (most_rows := most_rows - 1) >= 0:
            item = next(self._items, None)
            if isinstance(item, dict):
                results.append(item)
            elif item and (result := self._add(item)):
                results.append(result)
            if item is None or (self._spool.is_full and (self._spool.jobs or self._packs)):
                self._end_stretch(is_last=item is None)
        return results

    def take(self) -> Fed | None:
        if self._unplanned:
            return self._unplanned.popleft()
        members = []
        for number, work, label, route, body in self._spool.take_job():
            request = Request(ROUTES[route], body)
            members.append(Member(number, self._restore(label, request), work, is_repeatable(request)))
        self._rows_out += len(members)
        self._make_room()
        return SharedJob(members, self._sizer, self._end)

    def jobs(self) -> Iterator[SharedJob]:
        """Yield the planned jobs, each only once all that there is room for has been read."""
        while self.is_reading or self.has_items:
            if self.is_reading:
                self.read()
            elif isinstance(job := self.take(), SharedJob):
                yield job

    def rehearse(self) -> Totals:
        """Plan all the rows, and hand out none."""
        for _ in self.jobs():
            # The jobs of the last stretch need not be taken out to make room.
            if self._is_read:
                break
        return self.totals

    def _add(self, item: Any) -> Result | None:
        """Plan a row, or return its result if it is the twin of one that has ended."""
        request: Request | None = item.request
        try:
            encoded = request and json.dumps([item.label, request.route.name, request.body])
        except (TypeError, ValueError, RecursionError):
            encoded = None
        if not (request and encoded):
            self._unplanned.append(item)
            return None
        if (block := item.position // PACK_ROWS) != self._packs_block:
            # A pack keeps to one block of the input, so a resume makes the same ones, whatever is done in the others.
            self._close_packs()
            self._packs_block = block
        number = self.totals.rows
        self.totals.rows += 1
        first = self._spool.first_with(digest_of(request), number) if is_repeatable(request) else number
        if first == number:
            self._add_request(number, request, encoded)
            return None
        self.totals.twins += 1
        if result := self._spool.result_of(first):
            return self._twin(item, result)
        self._spool.add_twin(first, number, item.label)
        return None

    def _add_request(self, number: int, request: Request, encoded: str) -> None:
        route, body, totals = *request, self.totals
        tokens, most_output = self._sizer.prompt_size(route, body)[0], route.max_output(body)
        is_likely = most_output <= _LONGEST_LIKELY_ANSWER
        answers = most_output if is_likely else _USUAL_ANSWER * route.count_sequences(body)
        work = 1 + answers + tokens * _PROMPT_TOKEN_WORK
        totals.tokens, totals.most_output = totals.tokens + tokens, totals.most_output + most_output
        if kind := pack_kind(request):
            self._pack(kind, number, f"[{number}, {work}, {encoded[1:]}", len(body["input"]))
        else:
            self._has_only_packs = False
            prefix = prefix_of(route.as_chat(body), self._sizer.image_tokens) if route.generates else b""
            place = self._order.place(number, prefix, None if number < FIRST_ROWS else work)
            shared = min(place.shared_bytes // BYTES_A_TOKEN, tokens)
            totals.shared_tokens, work = totals.shared_tokens + shared, work - shared * _PROMPT_TOKEN_WORK
            self._spool.count(place.stored_bytes)
            self._add_job(place.key, [f"[{number}, {work}, {encoded[1:]}"])
        totals.work += work

    def _pack(self, kind: str, number: int, member: str, characters: int) -> None:
        pack = self._packs.setdefault(kind, _OpenPack([], number))
        pack.members.append(member)
        pack.characters += characters
        if len(pack.members) == PACK_ROWS or pack.characters >= PACK_CHARACTERS:
            self._close_pack(kind)

    def _close_packs(self) -> None:
        for kind in list(self._packs):
            self._close_pack(kind)

    def _close_pack(self, kind: str) -> None:
        pack = self._packs.pop(kind)
        self._add_job(self._order.place(pack.number, b"", None if pack.number < FIRST_ROWS else 0).key, pack.members)

    def _add_job(self, key: bytes, members: list[str]) -> None:
        self._spool.add_job(key, f"[{','.join(members)}]")
        self.totals.jobs += 1

    def _end_stretch(self, *, is_last: bool) -> None:
        self._close_packs()
        self._is_read, self._is_draining = is_last, not is_last
        self._make_room()

    def _make_room(self) -> None:
        if self._is_draining and not self._spool.jobs:
            self._order.clear()
            self._spool.clear()
            self._is_draining = False

    def _end(self, member: Member, result: Result, rows: int) -> Iterator[Result]:
        """Count a row that has ended, and return its twins' results."""
        self._rows_out, self._rows_ended = self._rows_out - 1, self._rows_ended + 1
        self._jobs_ended, self._work_ended = self._jobs_ended + 1 / rows, self._work_ended + member.work
        if member.may_have_twins and not (self._is_read or self._is_draining):
            # Twins of it may be yet to be read.
            self._spool.add_result(member.number, result)
        labels = self._spool.twins_of(member.number) if member.may_have_twins and self.totals.twins else ()
        return (self._twin(self._restore(label, None), result) for label in labels)

    def _twin(self, item: RequestItem, result: Result) -> Result:
        self._twins_ended += 1
        return item.with_result_of(result) | {SAVED_BY: "twin"}
