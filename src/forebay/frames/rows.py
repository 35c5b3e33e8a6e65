"""A table in memory as the input of a run."""

import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from forebay.frames.kinds import Frame
from forebay.tables.cells import cell_of
from forebay.tables.records import Input, Layout, Record, is_among, plain_name
from forebay.tables.results import EARLIER_ERROR, ERROR, FACTS, ID, is_results

_DEEPEST = 100


class FrameRows(Input):
    """Gives only the columns that a request needs, so that no other can keep a call from resuming."""

    may_be_empty = True

    def __init__(self, frame: Frame, layout: Layout, *, are_requests: bool) -> None:
        """The rows `are_requests` if no template reads them. A server would refuse the nulls of their structs."""
        self._frame = frame
        self.name, self.columns = "The table", [*frame.index_names, *frame.columns]
        named = {plain_name(name) for name in (*layout.required, *layout.optional)}
        self._are_requests = are_requests
        if is_results(frame.columns):
            named |= {ID, ERROR, EARLIER_ERROR, *FACTS}
        self._needed = [name for name in frame.index_names if plain_name(name) in named]
        self._needed += [name for name in frame.columns if layout.needs_all or is_among(name, named)]

    def records(self) -> Iterator[Record]:
        return self._records(self._needed)

    def whole_records(self, *, for_parquet: bool = False) -> Iterator[Record]:
        stored = {name: self._frame.arrow(name) for name in self.columns} if for_parquet else {}
        stored = {name: column for name, column in stored.items() if column is not None}
        for record in self._records([name for name in self.columns if name not in stored]):
            record.fields |= {name: column.slice(record.line - 1, 1) for name, column in stored.items()}
            yield record

    def originals(self) -> Iterator[dict[str, Any]]:
        return self._frame.originals()

    def _records(self, names: Sequence[str]) -> Iterator[Record]:
        for number, row in enumerate(self._frame.rows(names), 1):
            record = Record(number, f"row {number}", f"row-{number}")
            try:
                record.fields = {
                    name: cell_of(_plain(value), keeps_nulls=not self._are_requests) for name, value in row.items()
                }
            except (RecursionError, OSError, ValueError) as error:
                record.problem = f"holds a value that cannot be read: {error}"
            yield record


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a value of any library as one of Python's own, which is the same in every process."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if depth > _DEEPEST:
        raise RecursionError(f"it is nested more than {_DEEPEST} levels deep")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return [_plain(item, depth + 1) for item in items]
    return _plain(simpler, depth + 1) if (simpler := _simpler(value)) is not value else value


def _simpler(value: Any) -> Any:
    kind: Any = type(value)
    if kind.__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if kind.__module__.startswith("PIL."):
        return _as_png(value)
    if hasattr(kind, "tolist"):
        return str(value) if kind.__name__ in ("datetime64", "timedelta64") else value.tolist()
    # Its text would be its address in memory.
    return f"<{kind.__name__}>" if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__ else value


def _as_png(image: Any) -> bytes:
    file = io.BytesIO()
    stored = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else image.convert("RGB")
    stored.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()
