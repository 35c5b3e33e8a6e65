"""A row's line of output, in the shape of OpenAI's batch results, and the journal of those lines."""

import re
from array import array
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from forebay.batch.journal import REPLACES, SAVED_BY, Journal, Result
from forebay.batch.rows.requests import Row
from forebay.errors import ResponseError
from forebay.humanize import counted
from forebay.protocol.routes import CHAT, COMPLETE, EMBED, route_of_reply
from forebay.protocol.routes.base import TokenCounts
from forebay.strict_json import dumps_as_written
from forebay.tables.cells import Vector, as_json
from forebay.tables.results import NAMED_AS

_OPTIONAL_FIELDS = {"reasoning", "tool_calls", "input"}
_PLACE = re.compile(r"^(line|row|item) \d+.*?(?=: )")
_SHOWN_MODELS = 5
_CACHED_TOKENS = (("prompt_tokens_details", "cached_tokens"), ("input_tokens_details",), ("cache_read_input_tokens",))
_OF_FORMAT_1 = (CHAT, COMPLETE, EMBED)
_SAVINGS = {"twin": "by equal rows", "pack": "by packing", "cache": "by --cache"}


class RowJournal(Journal):
    command = "forebay run"
    noun = "row"
    mark = "fb"
    key_pattern = r"\d{1,10}"
    other_digest = (
        "holds the results of a different input or model, or of other flags, and none of them is for a row of this "
        "run. Choose another output, or delete it."
    )

    answer_name: str | None
    """The name under which the lines have a copy of their answers."""
    _not_longer = 0
    """How many reopened rows failed, and so keep the cut-off answers that they had."""

    def __contains__(self, line: object) -> bool:
        return (
            isinstance(line, int)
            and line >> 3 < len(self._recorded)
            and bool(self._recorded[line >> 3] & 1 << (line & 7))
        )

    def count_up_to(self, line: int) -> int:
        bits = int.from_bytes(self._recorded, "little")
        return bits.bit_count() - (bits >> line + 1).bit_count()

    def job_id(self, line: int) -> str:
        return f"row-{self.run_id}-{line}"

    def reopen(self, lines: Iterable[int]) -> None:
        """Count these cut-off answers as yet to do. Each stays in the file until a usable one has come for its row."""
        for line in lines:
            self._recorded[line >> 3] &= ~(1 << (line & 7))
            self._reopened.append(line)
        self.answered -= len(self._reopened)
        self.cut_off -= len(self._reopened)

    def append(self, results: Sequence[Result]) -> None:
        written = []
        for result in results:
            if not (self._reopened and self._reopened[bisect(self._reopened, result["line"]) - 1] == result["line"]):
                written.append(result)
            elif result["error"]:
                self._not_longer += 1
                self._count(self.key_of(result), {"error": None, "cut_off_at": 0})
            else:
                written.append(result | {REPLACES: True})
        super().append(written)

    def settle(self) -> None:
        """Take out the lines that later ones replace."""
        if self._has_replacements:
            self.rewrite({name: value for name, value in each.items() if name != REPLACES} for each in self.in_order())

    def remarks(self) -> Iterator[str]:
        if self.saved:
            yield f"{counted(self.saved.total(), 'request')} saved: {ways_saved(self.saved)}."
        if len(self._models) > 1:
            names = ", ".join(repr(name[:80]) for name in sorted(self._models))
            yield f"The answers are from more than one model: {names}. If that is not meant, start a new output."
        if self._not_longer:
            yield f"{counted(self._not_longer, 'row')} failed this time, and kept the answer that was cut off."
        elif self.cut_off:
            were, them = ("was", "it") if self.cut_off == 1 else ("were", "them")
            yield (
                f"{counted(self.cut_off, 'answer')} {were} cut off at max_tokens. "
                f"The same command with a higher --max-tokens asks for {them} again."
            )

    def name_of(self, result: Result) -> str:
        name: str = result["custom_id"]
        return name

    def tokens_of(self, result: Result) -> int:
        """Return the tokens that the server generated, or for an embedding those that it read."""
        if is_reused(result):
            return 0
        used = usage_of(result)
        return used.output_tokens or used.input_tokens

    def prompt_tokens_of(self, result: Result) -> tuple[int, int | None]:
        route = route_of_reply(in_reply(result))
        if is_reused(result) or not (route and route.generates):
            return 0, None
        used = route.usage(in_reply(result))
        is_told = used.cached_tokens or any(in_reply(result, "usage", *path) is not None for path in _CACHED_TOKENS)
        return used.input_tokens, used.cached_tokens if is_told else None

    def key_of(self, result: Result) -> str:
        return str(result["line"])

    def _rank_of(self, key: str, result: Result) -> int:
        return int(key)

    def _note(self, key: str, result: Result) -> bool:
        self._has_replacements |= REPLACES in result
        if (line := int(key)) in self:
            return False
        self._recorded.extend(bytes(max((line >> 3) + 1 - len(self._recorded), 0)))
        self._recorded[line >> 3] |= 1 << (line & 7)
        if (
            not result["error"]
            and isinstance(model := in_reply(result, "model"), str)
            and len(self._models) < _SHOWN_MODELS
        ):
            self._models.add(model)
        self.cut_off += cut_off_at(result) is not None
        self.answer_name = self.answer_name or result.get(NAMED_AS)
        self.optional_fields |= result.keys() & _OPTIONAL_FIELDS
        return True

    def _encoded(self, line: Result) -> str:
        last = {"answer": line["answer"].as_json()} if isinstance(line.get("answer"), Vector) else {}
        last |= {"input": dumps_as_written(as_json(line["input"]))} if "input" in line else {}
        rest = super()._encoded({name: value for name, value in line.items() if name not in last} if last else line)
        return rest[:-1] + "".join(f', "{name}": {text}' for name, text in last.items()) + "}"

    def _clear(self) -> None:
        super()._clear()
        self._recorded = bytearray()
        """One bit for each line of the input."""
        self._reopened = array("q")
        """The lines of the reopened rows, in order."""
        self._has_replacements = False
        self._models: set[str] = set()
        self.cut_off = 0
        self.answer_name = None
        self.optional_fields: set[str] = set()
        """The optional fields that at least one line has."""


def result_of(row: Row, answer: Any = None, response: Any = None, error: Any = None) -> Result:
    named = {"custom_id": row.custom_id, "line": row.line, "answer": answer, "response": response, "error": error}
    return named | {"row_digest": row.digest} | ({"request_digest": row.request_digest} if row.request_digest else {})


def moved_to(row: Row, result: Result) -> Result:
    """Return the result that an equal request had, as that of this row."""
    if error := result["error"]:
        error = error | {"message": _PLACE.sub(lambda _: row.place, error["message"])}
    kept = {name: value for name, value in result.items() if name != REPLACES}
    # The input's columns are filled in again when the run ends.
    kept |= {"input": None} if "input" in kept else {}
    return kept | result_of(row, result.get("answer"), result.get("response"), error)


def is_reused(result: Result) -> bool:
    """Return whether no server did any work for the row."""
    return result.get(SAVED_BY) in ("twin", "cache")


def answer_of(result: Result) -> Any:
    """Return the answer in a line of the journal, as a Vector if it is one."""
    answer, route = result.get("answer"), route_of_reply(in_reply(result))
    is_vector = route and route.embeds and isinstance(answer, list) and answer and isinstance(answer[0], int | float)
    return Vector(answer) if is_vector and answer else answer


def usage_of(result: Result) -> TokenCounts:
    """Return the tokens of the row's reply, with 0 for each count that it lacks."""
    return (route_of_reply(reply := in_reply(result)) or CHAT).usage(reply)


def cut_off_at(result: Result) -> int | None:
    """Return the limit that has cut the row's answer off. A line of format 1 shows it only by its count of tokens."""
    if result["error"] or "cut_off_at" in result:
        limit = result.get("cut_off_at")
        return limit if isinstance(limit, int) else None
    reasons, tokens = finish_reasons(result), in_reply(result, "usage", "completion_tokens")
    return tokens // len(reasons) if "length" in reasons and isinstance(tokens, int) else None


def finish_reasons(result: Result) -> list[Any]:
    route = route_of_reply(reply := in_reply(result))
    return route.finish_reasons(reply) if route else []


def has_failed(result: Result) -> bool:
    """Return whether the row has no answer. Format 1 took empty replies, refusals and NaN for answers."""
    route = route_of_reply(reply := in_reply(result))
    # Only its request says how to read a vector in base64, and a reply that is stored without them has been checked.
    item = in_reply(result, "data", 0)
    is_checked = route not in _OF_FORMAT_1 or (isinstance(item, dict) and isinstance(item.get("embedding", ""), str))
    if result["error"] or route is None or is_checked:
        return bool(result["error"])
    try:
        route.usable({"input": reply.get("data"), "max_tokens": 1}, reply)
    except ResponseError:
        return True
    return False


def in_reply(result: Result, *path: str | int) -> Any:
    """Return the value at a path in the server's reply, or None if there is none."""
    value: Any = result
    try:
        for step in ("response", "body", *path):
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def ways_saved(counts: Mapping[str, int]) -> str:
    """Say how many requests were saved in each way."""
    return ", ".join(f"{count:,} {_SAVINGS.get(way, way)}" for way, count in sorted(counts.items()) if count)
