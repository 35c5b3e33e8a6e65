"""Reading the known values, and the records of a run."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forebay.batch.output import Output
from forebay.errors import InputError
from forebay.files.source import Source
from forebay.tables.cells import is_own_header, unguarded
from forebay.tables.json_records import is_too_deep
from forebay.tables.reading import Table
from forebay.tables.records import Layout, Record, find, plain_name, value_of

TYPE_FIELD = "(type)"
_TOTALS = ("total", "totals", "grand_total", "sum", "summe", "gesamt", "totale")
"""What a spreadsheet's last row has in place of a file's name."""
_LAYOUT = Layout(("file",), needs_all=True, has_flags=False)


@dataclass
class Known:
    data: Any
    type: str | None = None


@dataclass
class Truth:
    by_file: dict[str, Known]
    delimiter: str | None
    """The delimiter, if it is a CSV file."""


@dataclass
class ExtractedRun:
    name: str
    records: dict[str, dict[str, Any]]

    @property
    def documents_a_minute(self) -> float | None:
        """Return the documents that were answered for each minute that the command ran, over all its resumes."""
        ends: defaultdict[float, list[float]] = defaultdict(list)
        answered = 0
        for record in self.records.values():
            if isinstance(record.get("started_at"), int | float) and isinstance(record.get("ended_at"), int | float):
                ends[record["started_at"]].append(record["ended_at"])
                answered += not record.get("error")
        seconds = sum(max(each) - start for start, each in ends.items())
        return 60 * answered / seconds if seconds > 0 else None


def read_truth(path: Path, encoding: str | None = None, sheet: str | None = None) -> Truth:
    truth: dict[str, Known] = {}
    with Source.of(path) as source:
        table = Table(source, replace(_LAYOUT, encoding=encoding, sheet=sheet))
        for name, record in _by_file(table):
            known = _known(record)
            if _page_in(record) is None:
                truth[name] = known
            else:
                truth.setdefault(name, Known([], known.type)).data.append(known.data)
    if not any(known.data or known.type for known in truth.values()):
        raise InputError(f"{path} has no field beside 'file'")
    return Truth(truth, table.delimiter)


def _page_in(record: Record) -> Any:
    """Return the page that a row is for. A table made with --keep-pages has a row for each page."""
    return value_of(record.fields, "page") if any(name.startswith("data.") for name in record.fields) else None


def read_run(path: Path) -> ExtractedRun:
    output = Output(path)
    journal = path if output.is_array and not output.journal_path.exists() else output.journal_path
    if journal != path and not journal.exists():
        raise InputError(f"{path} is scored from its journal, and {journal} is not there")
    records = {}
    with Source.of(journal) as source:
        for name, record in _by_file(Table(source, _LAYOUT)):
            if "data" not in record.fields:
                raise InputError(f"{journal}, {record.place}: not a record of forebay extract, since it has no 'data'")
            records[name] = record.fields
    return ExtractedRun(str(path), records)


def _by_file(table: Table) -> Iterator[tuple[str, Record]]:
    """Yield each record with its file's name. A bad row stops it all, since a score that left it out would mislead."""
    places: dict[tuple[str, str], str] = {}
    for record in table.records():
        if table.format == "csv" and not is_own_header(record.fields):
            # It may be an output from which columns have been deleted.
            record.fields = {name: unguarded(cell) for name, cell in record.fields.items()}
        file = value_of(record.fields, "file")
        if record.problem or not isinstance(file, str) or not file.strip():
            raise InputError(f"{table.name}, {record.place}: {record.problem or 'has no name in the column file'}")
        if plain_name(file).rstrip(":") in _TOTALS and record.text is None:
            continue
        # As Windows and macOS write a path.
        name = unicodedata.normalize("NFC", file.strip().replace("\\", "/")).removeprefix("./")
        if (first := places.setdefault((name, str(_page_in(record))), record.place)) != record.place:
            raise InputError(f"{table.name}, {record.place}: {name!r} is already on {first}")
        yield name, record
    if not places:
        raise InputError(f"{table.name} has no rows")


def _known(record: Record) -> Known:
    """Return the known values in a record like the command's own, a corrected row of its table, or plain columns."""
    fields = {name: _unpacked(value) if record.text is None else value for name, value in record.fields.items()}
    kind = value_of(fields, "type") or None
    if isinstance(data := value_of(fields, "data"), dict | list):
        return Known(data, kind)
    if spread := {name[5:]: value for name, value in fields.items() if plain_name(name).startswith("data.")}:
        return Known(spread, kind)
    # Of a document that failed, in an output that stands in for the truth.
    if {"data", "error"} <= fields.keys():
        return Known({}, kind)
    file = find(fields, "file")
    return Known({name: value for name, value in fields.items() if name != file})


def _unpacked(cell: Any) -> Any:
    """Return the cell, parsed if it is the text of a JSON list or object."""
    if not isinstance(cell, str):
        return cell
    if cell.startswith(("[", "{")) and not is_too_deep(cell):
        try:
            return json.loads(cell)
        except ValueError:
            return cell
    return cell
