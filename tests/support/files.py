"""Inputs for the readers."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from forebay.files import text
from forebay.files.source import Source
from forebay.tables import delimited, json_records, parquet, xlsx
from forebay.tables.reading import Table
from forebay.tables.records import Layout


@contextmanager
def table_of(content, name, required=("prompt",), optional=("id",), **layout):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
        yield Table(Source(path), Layout(required, optional, **layout))


def limit_lines(monkeypatch, characters):
    for module in (text, delimited, json_records, parquet, xlsx):
        monkeypatch.setattr(module, "LONGEST_LINE", characters)
