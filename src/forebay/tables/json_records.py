"""JSON Lines, and JSON whose values do not keep to lines: an array, or objects laid out for reading."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any

from forebay.errors import InputError
from forebay.files.text import LONGEST_LINE, TextFile
from forebay.strict_json import ExactNumber
from forebay.tables.records import Record

DEEPEST_NESTING = 100

_PIECE = 2**16
# A string that is never closed ends with its line. So it always matches, in one pass, and spoils no other line.
_STRING = r'"(?:[^"\\\n]++|\\.?)*+"?'
_TOKEN = re.compile(_STRING + r"|[\[\]{}]")
_SCALAR = re.compile(_STRING + r'|[^\s,\[\]{}"]++')
_GAP = re.compile("[\\s,\ufeff\x1a]*+")
_JOINT = re.compile("}[ \t\ufeff]*+(?={)")
_OPENER = {"]": "[", "}": "{"}


# Pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_float=ExactNumber, parse_constant=lambda name: None if name == "NaN" else float(name))


def read_lines(file: TextFile, most_values: int | None = None) -> Iterator[Record]:
    joints = 0
    for number, line in file.lines():
        if most_values and len(line) > most_values and sum(map(line.count, ",[{")) > most_values:
            raise InputError(f"{file.name}, line {number}: more than {most_values:,} commas and opening brackets")
        if is_too_deep(line):
            raise _too_deep(file, number)
        for index, text in enumerate(_objects_in(line)):
            # As if the line break were there.
            joints += index > 0
            yield _filled(Record(number + joints, f"line {number}", f"line-{number + joints}"), text)


def _objects_in(line: str) -> Iterator[str]:
    """Split a line into its objects. It has several where a file with no last line break was joined to the next."""
    start = 0
    with suppress(ValueError):
        while _JOINT.search(line, start):
            end = _DECODER.raw_decode(line, start)[1]
            if not (joint := _JOINT.match(line, end - 1)):
                break
            yield line[start:end]
            start = joint.end()
    yield line[start:]


def read_values(file: TextFile) -> Iterator[Record]:
    """Yield a record for each item of an array. A string stands for a prompt."""
    for number, (line, text) in zip(count(1), _Values(file)):
        record = Record(number, f"item {number} (line {line})", f"row-{number}")
        yield _filled(record, text, takes_strings=True)


def _filled(record: Record, text: str, *, takes_strings: bool = False) -> Record:
    record.text, record.code = text, "invalid_json_line"
    value: Any = None
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        record.problem = f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno})"
    except ValueError:
        record.problem = "holds a number with too many digits"
    if isinstance(value, dict):
        record.fields = value
    elif takes_strings and isinstance(value, str):
        record.fields = {"prompt": value}
    else:
        record.problem = record.problem or "not a JSON object"
    return record


def is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= DEEPEST_NESTING:
        return False
    depth = 0
    for token in _TOKEN.finditer(text):
        mark = text[token.start()]
        depth += (mark in "[{") - (mark in "]}")
        if depth > DEEPEST_NESTING:
            return True
    return False


def _too_deep(file: TextFile, line: int) -> InputError:
    return InputError(f"{file.name}, line {line}: nested more than {DEEPEST_NESTING} levels deep")


# This is not ijson, which gives no line numbers, and stops at a bad item where we fail only that row.
class _Values:
    """Cuts the text into values by its brackets, holding one value at a time."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._pieces = file.pieces(_PIECE)
        self._text = ""
        self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, str]]:
        is_in_array = False
        while mark := self._next_mark():
            if mark == ("]" if is_in_array else "["):
                is_in_array = not is_in_array
                self._take(self._at + 1)
                continue
            while (end := self._end_of_value()) is None and self._read_more():
                pass
            if end is None:
                raise self._broken("the value that starts here never ends. The file is cut short, or a quote is stray")
            if end - self._at > LONGEST_LINE:
                raise self._file.too_long(self._line)
            yield self._line, self._take(end)
        if is_in_array:
            raise self._broken("the array never ends, so the file is cut short")

    def _next_mark(self) -> str:
        while True:
            self._take(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _end_of_value(self) -> int | None:
        """Return where the value ends, or None if it may go on past what has been read."""
        if scalar := _SCALAR.match(self._text, self._at):
            return scalar.end() if scalar.end() < len(self._text) else None
        unclosed: list[str] = []
        for token in _TOKEN.finditer(self._text, self._at):
            mark = self._text[token.start()]
            if mark in "[{":
                unclosed.append(mark)
            elif mark != '"' and (not unclosed or unclosed.pop() != _OPENER[mark]):
                raise self._broken("the brackets of the value that starts here do not match")
            if len(unclosed) > DEEPEST_NESTING:
                raise _too_deep(self._file, self._line)
            if not unclosed:
                return token.end()
        return None

    def _read_more(self) -> bool:
        """Read as much again as is held, since a value is scanned from its start each time."""
        held = self._text[self._at :]
        if len(held) > LONGEST_LINE:
            raise self._file.too_long(self._line)
        more = "".join(islice(self._pieces, len(held) // _PIECE + 1))
        self._text, self._at = held + more, 0
        return bool(more)

    def _take(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        self._line += taken.count("\n")
        return taken

    def _broken(self, reason: str) -> InputError:
        return InputError(f"{self._file.name}, line {self._line}: {reason}")
