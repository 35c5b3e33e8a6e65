"""Several files as one table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from forebay.files.remote import is_on_the_web, is_url, local_path
from forebay.files.shards import Shard
from forebay.files.source import Copies, Source
from forebay.tables.cells import Typed
from forebay.tables.reading import Table
from forebay.tables.records import Input, Layout, Record, find


class JoinedTable(Input):
    """Numbers the lines on from one file to the next. An input of one named file reads just as that file does."""

    def __init__(self, shards: Sequence[Shard], layout: Layout, copies: Copies) -> None:
        self._shards = shards
        self._tables = [Table(Source.at(shard.location, copies), _without(shard, layout)) for shard in shards]
        first, more = self._tables[0], len(shards) - 1
        self.name = first.name + (f" with {more:,} more" if more else "")
        self.has_types = all(table.has_types for table in self._tables)
        self.delimiter = next((table.delimiter for table in self._tables if table.delimiter), None)
        self._is_all_parquet = all(table.format == "parquet" for table in self._tables)
        self.suffix = "tsv" if self.delimiter == "\t" else "jsonl" if first.format == "text" else str(first.format)
        self._starts = [0]
        """For each file, the lines before it. The first reading finds them."""

    def records(self) -> Iterator[Record]:
        return self._joined(Table.records)

    def whole_records(self, *, for_parquet: bool = False) -> Iterator[Record]:
        return self._joined(lambda table: table.whole_records(for_parquet=for_parquet and self._is_all_parquet))

    def parquet_metadata(self) -> dict[bytes, bytes]:
        first, *others = (table.parquet_metadata() for table in self._tables)
        # Of a pandas index that is a range, each shard has its own.
        return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}

    def _joined(self, read: Callable[[Table], Iterator[Record]]) -> Iterator[Record]:
        for number, (shard, table) in enumerate(zip(self._shards, self._tables, strict=True)):
            start = last = self._starts[number]
            end = self._starts[number + 1] if number + 1 < len(self._starts) else None
            folder = _folder_of(shard.location)
            partition = {name: _typed(value) for name, value in shard.partition.items()}
            for record in read(table):
                record.folder = folder
                if shard.name:
                    record.first_content = (
                        ascii((shard.name, start, *shard.partition.items())).encode() + record.content
                    )
                    record.is_of_a_shard = True
                    record.line = last = start + record.line
                    record.place, record.default_id = (
                        f"{record.place} of {shard.name}",
                        f"{shard.name}:{record.default_id}",
                    )
                    record.fields |= {name: value for name, value in partition.items() if name not in record.fields}
                    # Parquet as it is stored also has its empty rows.
                    if end is not None and last > end:
                        break
                yield record
            if end is None:
                self._starts.append(last)


def _without(shard: Shard, layout: Layout) -> Layout:
    """Return the layout of one file, which need not have the columns that its folders stand for."""
    return replace(layout, required=tuple(name for name in layout.required if find(shard.partition, name) is None))


def _typed(value: str | None) -> str | None:
    is_number = value is not None and value.isascii() and value.isdecimal() and len(value) < 19
    return Typed(value, int(value)) if value and is_number and str(int(value)) == value else value


def _folder_of(location: str) -> str:
    if is_url(location):
        return "" if is_on_the_web(location) else location.rpartition("/")[0]
    return str(local_path(location).parent)
