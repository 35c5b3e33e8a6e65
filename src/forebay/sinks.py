"""Where embeddings go. A sink is anything with a `write`."""

import logging
import os
import weakref
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, Self

from forebay import strict_json
from forebay.errors import InputError
from forebay.files.atomic import sync_folder
from forebay.system.extras import require_extra

__all__ = ["Embedded", "ParquetSink", "Sink"]

logger = logging.getLogger(__name__)


class Embedded(NamedTuple):
    id: str | int
    vector: list[float]
    metadata: Mapping[str, Any]


class Sink(Protocol):
    def write(self, records: Sequence[Embedded], /) -> Awaitable[object] | None:
        """Store vectors. It is called on the embedding thread, one call at a time, and may be `async def` for a
        `Client`."""


class ParquetSink:
    """Writes the columns `id` (text), `vector` (float32) and `metadata` (JSON). The file appears when it is closed."""

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        require_extra("parquet", ("pyarrow",), "A ParquetSink needs pyarrow.")
        self._path = Path(path)
        self._overwrites = overwrite
        # Parquet cannot be read without its footer, so a file that was cut short must not bear the name.
        self._partial = self._path.with_name(f"{self._path.name}.{os.getpid()}.partial")
        if self._path.is_dir() or (self._path.exists() and not overwrite):
            raise InputError(f"{self._path} exists. Choose another name, or pass overwrite=True.")
        try:
            self._file = self._partial.open("xb")
        except OSError as error:
            raise self._unwritable(error) from None
        self._writer: Any = None
        self._dimensions = 0
        weakref.finalize(self, _warn_if_open, self._file, self._path)

    def write(self, records: Sequence[Embedded], /) -> None:
        import pyarrow

        if self._file.closed:
            raise InputError(f"The sink for {self._path} is closed")
        if not records:
            return
        self._dimensions = self._dimensions or len(records[0].vector)
        columns = zip(*map(self._row, records), strict=True)
        table = pyarrow.table([list(column) for column in columns], schema=self._schema())
        try:
            self._open_writer().write_table(table)
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        if self._file.closed:
            return
        try:
            with self._file:
                self._open_writer().close()
                self._file.flush()
                os.fsync(self._file.fileno())
            # Someone may have taken the name since the sink was opened.
            if self._path != self._partial and self._path.exists() and not self._overwrites:
                raise InputError(f"{self._path} has appeared meanwhile, so the vectors stay in {self._partial}")
            self._partial.replace(self._path)
            sync_folder(self._path.parent)
        except OSError as error:
            raise self._unwritable(error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close the file. After an error what was written is kept, but never in place of a file that may be whole."""
        if kind and self._writer is None:
            self._file.close()
            self._partial.unlink(missing_ok=True)
            return
        if kind and self._path.exists():
            self._path = self._partial
        self.close()

    def _row(self, record: Embedded) -> tuple[str, list[float], str]:
        if len(record.vector) != self._dimensions:
            raise InputError(
                f"The vector of {record.id!r} has {len(record.vector)} numbers, and not {self._dimensions}"
            )
        try:
            return str(record.id), record.vector, strict_json.dumps(dict(record.metadata), default=_plain)
        except (TypeError, ValueError) as error:
            raise InputError(f"The metadata of {record.id!r} is not JSON: {error}") from None

    def _schema(self) -> Any:
        import pyarrow

        vector = pyarrow.list_(pyarrow.float32(), self._dimensions or -1)
        columns = {"id": pyarrow.string(), "vector": vector, "metadata": pyarrow.string()}
        return pyarrow.schema(columns, metadata={"forebay_format": "1"})

    def _open_writer(self) -> Any:
        from pyarrow import parquet

        self._writer = self._writer or parquet.ParquetWriter(self._file, self._schema())
        return self._writer

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"Cannot write {self._path}: {error.strerror or error}")


def _plain(value: Any) -> Any:
    """Return a value for JSON. NumPy's values stay numbers, and dates and the like become their text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _warn_if_open(file: IO[bytes], path: Path) -> None:
    if not file.closed:
        logger.warning("%s was not written, because its ParquetSink was never closed. Use it in a `with`.", path)
