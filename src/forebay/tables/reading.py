"""Choosing the reader for a file. What it holds counts for more than its name."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

from forebay.errors import InputError
from forebay.files.source import Source
from forebay.files.text import PASS_ENCODING, TextFile
from forebay.tables import headers, json_records, parquet
from forebay.tables.delimited import Delimited, head_of
from forebay.tables.records import Input, Layout, Record, damage_in, is_fence, plain_name

_OF_SUFFIX = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "csv": "csv", "tsv": "csv", "tab": "csv"}
# How a file starts: `{"a": 1}`.
_OBJECT = re.compile(r'\{\s*(["}]|$)')
# `[{"a"`, `[` alone, or `["a", "b"]`, but not the prompt `[Draft] Hello`.
_ARRAY = re.compile(r'\[\s*(\{\s*("|$)|\]?\s*$|".*"\s*(,|\])\s*$)', re.MULTILINE)
# A first line such as `["a"]`, and then objects on lines of their own.
_NO_OPENING = re.compile(r"\[[^\n]*[^\s,\[{}][ \t]*\n\s*\{")
# An object that goes on in the next line.
_LAID_OUT = re.compile(r'\{([^\n]*[,\[{])?[ \t]*\n\s*("|[ \t]\{)')
_TAGGED = re.compile(r"<(!doctype\s+html|html|table|\?xml)[\s>]", re.IGNORECASE)
_MARKUP_LINES = 10
_NAME = re.compile(r'("?)\w+( \w+){0,2}\1')


class Table(Input):
    """One file of records."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self.name = source.name
        self._source = source
        self._read: Callable[[], Iterator[Record]]
        suffix = suffix_of(source.path.name)
        self.format = layout.format or _binary_format_of(source, suffix)
        if layout.sheet is not None and self.format != "xlsx":
            raise InputError(f"--sheet is for an Excel workbook, and {self.name} is none")
        if self.format == "parquet":
            self._read = partial(parquet.read_parquet, source)
        elif self.format == "xlsx":
            # Imported here, since openpyxl takes a quarter of a second.
            from forebay.tables.xlsx_sheet import Sheet

            self._read = Sheet(source, layout)
        else:
            self._open_text(TextFile(source, layout.encoding, advice=PASS_ENCODING), layout, _OF_SUFFIX.get(suffix))
        self.has_types = self.format not in ("csv", "xlsx")

    def records(self) -> Iterator[Record]:
        return self._read()

    def whole_records(self, *, for_parquet: bool = False) -> Iterator[Record]:
        return parquet.read_as_stored(self._source) if for_parquet and self.format == "parquet" else self.records()

    def parquet_metadata(self) -> dict[bytes, bytes]:
        return parquet.metadata_of(self._source) if self.format == "parquet" else {}

    def _open_text(self, file: TextFile, layout: Layout, by_name: str | None) -> None:
        self.format = self.format or _format_of(file, layout, by_name)
        if self.format == "csv":
            self._read = delimited = Delimited(file, layout)
            self.delimiter = delimited.delimiter
        else:
            readers = {"jsonl": json_records.read_lines, "json": json_records.read_values, "text": _read_text}
            self._read = partial(readers[self.format], file)


def suffix_of(name: str) -> str:
    """Return the ending that tells a file's format, with no dot and no `.gz`."""
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def _binary_format_of(source: Source, suffix: str) -> str | None:
    start = source.start(5)
    if start.startswith(b"PK\x03\x04"):
        with source.opened() as file, suppress(zipfile.BadZipFile):
            names = zipfile.ZipFile(file).namelist()
            if "xl/workbook.bin" in names or "content.xml" in names:
                raise InputError(
                    f"{source.name} is an OpenDocument file or a binary workbook. Save it as .xlsx or CSV."
                )
            return "xlsx" if any(name.startswith("xl/") for name in names) else None
        return "xlsx" if suffix in ("xlsx", "xlsm") else None
    return "parquet" if start == parquet.MAGIC + b"\x15" or suffix == "parquet" else None


def _format_of(file: TextFile, layout: Layout, by_name: str | None) -> str:
    start = next(file.pieces(2**14), "").lstrip("\ufeff \t\n")
    if start.startswith("[") and (by_name == "jsonl" or _ARRAY.match(start)):
        return "jsonl" if _NO_OPENING.match(start) else "json"
    if _LAID_OUT.match(start):
        return "json"
    if _OBJECT.match(start):
        return "jsonl"
    if markup := _markup_in(start):
        raise InputError(
            f"{file.name} is {markup}, whose markup would be sent as prompts. "
            "Save it as CSV or plain text, or take whole lines with --format text."
        )
    if by_name or layout.delimiter or layout.header_line:
        return by_name or "csv"
    if "\0" in start:
        raise InputError(f"{file.name} is not text: it holds zero bytes. If it is text, pass --encoding.")
    return "csv" if _is_table(file, layout) else "text"


def _markup_in(start: str) -> str | None:
    if _TAGGED.match(start):
        return "HTML or XML"
    # After a quote it may be inside a cell, and models often answer with a table.
    lines = [line.strip() for line in start.partition('"')[0].splitlines() if line.strip()][:_MARKUP_LINES]
    for names, rule in pairwise(lines):
        if "|" in names and "---" in rule and not rule.strip("-|+: "):
            return "a table as a database prints it" if "+" in rule else "a Markdown table"
    return None


def _is_table(file: TextFile, layout: Layout) -> bool:
    head = head_of(file, layout)
    if layout.takes_any and not layout.required:
        layout = replace(layout, required=("prompt",))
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
            if layout.takes_any:
                return True
            raise InputError(
                f"{file.name} looks like a table, and has no column 'prompt'. "
                "Make the prompt with --template '{{ COLUMN }}', or take whole lines with --format text."
            )
    return False


def _read_text(file: TextFile) -> Iterator[Record]:
    for number, text in file.lines():
        record = Record(number, f"line {number}", f"line-{number}", {"prompt": text}, damage_in(text))
        yield record.revised(problem="is a Markdown code fence, and no prompt") if is_fence(text) else record
