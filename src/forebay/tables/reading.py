"""Choosing the reader for a file. What it holds counts for more than its name."""

import logging
import re
from collections.abc import Callable, Iterator
from functools import partial

from forebay.errors import InputError
from forebay.source import Source
from forebay.tables import headers, json_records, parquet
from forebay.tables.delimited import Delimited, head_of
from forebay.tables.records import Layout, Record, damage_in, plain_name
from forebay.text_file import TextFile

logger = logging.getLogger(__name__)

_OF_SUFFIX = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "csv": "csv", "tsv": "csv", "tab": "csv"}
# How a file starts: `{"a": 1}`.
_OBJECT = re.compile(r'\{\s*(["}]|$)')
# `[{"a"`, `[` alone, or `["a", "b"]`, but not the prompt `[Draft] Hello`.
_ARRAY = re.compile(r'\[\s*(\{\s*("|$)|\]?\s*$|".*"\s*(,|\])\s*$)', re.MULTILINE)
# A first line such as `["a"]`, and then objects on lines of their own.
_NO_OPENING = re.compile(r"\[[^\n]*[^\s,\[{}][ \t]*\n\s*\{")
# An object that goes on in the next line.
_LAID_OUT = re.compile(r'\{([^\n]*[,\[{])?[ \t]*\n\s*("|[ \t]\{)')
_NAME = re.compile(r'("?)\w+( \w+){0,2}\1')


class Table:
    """It can be read again and again, and holds one record in memory at a time."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self.name = source.name
        self.records: Callable[[], Iterator[Record]]
        suffix = source.path.name.lower().removesuffix(".gz").rpartition(".")[2]
        if layout.format == "parquet" or (not layout.format and _is_parquet(source, suffix)):
            self.records = partial(parquet.read_parquet, source)
            return
        file = TextFile(source, layout.encoding)
        kind = layout.format or _format_of(file, layout, _OF_SUFFIX.get(suffix))
        _check_encoding(file)
        readers = {"jsonl": json_records.read_lines, "json": json_records.read_values, "text": _read_text}
        self.records = Delimited(file, layout) if kind == "csv" else partial(readers[kind], file)


def _check_encoding(file: TextFile) -> None:
    if file.is_in_another_alphabet:
        raise InputError(
            f"{file.name} is not UTF-8, and does not look like Windows-1252. "
            "Pass --encoding with its encoding, such as cp1251, gbk, shift_jis or cp1252."
        )
    if file.is_windows_1252:
        logger.warning("%s is not UTF-8, and is read as Windows-1252. If it is not, pass --encoding.", file.name)


def _is_parquet(source: Source, suffix: str) -> bool:
    start = source.start(5)
    return start == parquet.MAGIC + b"\x15" or suffix == "parquet"


def _format_of(file: TextFile, layout: Layout, by_name: str | None) -> str:
    start = next(file.pieces(2**14), "").lstrip("\ufeff \t\n")
    if start.startswith("[") and (by_name == "jsonl" or _ARRAY.match(start)):
        return "jsonl" if _NO_OPENING.match(start) else "json"
    if _LAID_OUT.match(start):
        return "json"
    if _OBJECT.match(start):
        return "jsonl"
    if by_name or layout.delimiter or layout.header_line:
        return by_name or "csv"
    if "\0" in start:
        raise InputError(f"{file.name} is not text: it holds zero bytes. If it is text, pass --encoding.")
    return "csv" if _is_table(file, layout) else "text"


def _is_table(file: TextFile, layout: Layout) -> bool:
    head = head_of(file, layout)
    if {plain_name(name) for name in layout.required} != {"prompt"}:
        return True
    lines = [line for line in head if line[1].strip()][:10]
    for header in headers.fitting(head, layout):
        if header.is_table_like(layout) or (header.line == lines[0][0] and len(header.cells) == 1):
            return True
    if len(lines) > 1:
        first = headers.readings(lines[:1], headers.DELIMITERS)[0]
        widths = {len(headers.readings([line], first.delimiter)[0].cells) for line in lines}
        if len(first.cells) > 1 and len(widths) == 1 and all(map(_NAME.fullmatch, first.cells)):
            raise InputError(
                f"{file.name} looks like a table, and has no column 'prompt'. "
                "Make the prompt with --template '{{ COLUMN }}', or take whole lines with --format text."
            )
    return False


def _read_text(file: TextFile) -> Iterator[Record]:
    for number, text in file.lines():
        yield Record(number, f"line {number}", f"line-{number}", {"prompt": text}, damage_in(text))
