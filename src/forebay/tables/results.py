"""The columns that a run adds to a table, and how the next run knows them when that table is its input."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain, count, takewhile
from typing import Any

from forebay.tables.cells import is_own_header
from forebay.tables.records import plain_name

ID, ANSWER, ERROR = "custom_id", "answer", "error"
FACTS = ("finish_reason", "prompt_tokens", "completion_tokens")
"""These say how one step's request went, so the next step has its own in their place."""
EXTRAS = ("reasoning", "tool_calls")
"""These come last, if any row has them."""
EARLIER_ERROR = "earlier_error"
"""Why the row failed in an earlier step, and so lacks that step's answer."""
FAILED_EARLIER = "failed in an earlier step, so it has no answer to go on from. The cause:"
INPUT, NAMED_AS = "input", "as"
"""The fields of a JSON line that hold the input's columns, and the name that its answer has too."""

Fields = Mapping[str, Any]


def is_result_line(fields: Fields) -> bool:
    """Return whether the row is a line of a run's JSON output."""
    return "row_digest" in fields and isinstance(fields.get("response", ""), dict | None) and ID in fields


def is_results(names: Collection[str]) -> bool:
    """Return whether these are the columns of an earlier step's results, from a file or in a DataFrame."""
    return ERROR in names and (is_own_header(names) or all(name in names for name in FACTS))


def readable(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the row with all that a template can name. A JSON line of results has more columns in `input`."""
    if is_result_line(fields) and isinstance(kept := fields.get(INPUT), dict):
        return {f"{INPUT}.{name}" if name in fields else name: value for name, value in kept.items()} | fields
    return fields


def earlier_error(fields: Fields) -> str | None:
    """Return why a row of results has failed, in the first step in which it did."""
    errors = (_plain(fields.get(EARLIER_ERROR)), _plain(fields.get(ERROR)))
    error = next(filter(None, errors), None)
    return str(error.get("message")) if isinstance(error, dict) else error and str(error)


def as_table_row(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON line of results as the same step's row in a table would be, and any other row as it is."""
    if not is_result_line(fields):
        return fields
    name = str(fields.get(NAMED_AS) or ANSWER)
    own = {ID: fields[ID], name: fields.get(ANSWER), ERROR: earlier_error({ERROR: fields.get(ERROR)})}
    own |= dict.fromkeys(FACTS) | {each: fields[each] for each in EXTRAS if each in fields}
    kept = fields[INPUT] if isinstance(fields.get(INPUT), dict) else {}
    return dict(zip(apart_from(tuple(own), tuple(kept)), kept.values(), strict=True)) | own


class KeptColumns:
    """The input's columns as a run keeps them. Of an earlier step it keeps the answers, and one column of errors."""

    def __init__(self, columns: Iterable[str], own: Iterable[str], *, replaces_id: bool) -> None:
        columns = tuple(columns)
        self.merges_errors = is_results(columns)
        replaced = (ERROR, EARLIER_ERROR, *FACTS, *[ID] * replaces_id) if self.merges_errors else ()
        self.sources = tuple(name for name in columns if name not in replaced)
        # Under their names, these would read as the new step's.
        stale = [name for name in takewhile(lambda name: name in EXTRAS, reversed(columns)) if self.merges_errors]
        self.renamed = dict(zip(self.sources, apart_from((*own, *stale), self.sources), strict=True))
        self.names = [*self.renamed.values(), *[EARLIER_ERROR] * self.merges_errors]
        self.is_unchanged = self.names == list(columns)

    def cells(self, fields: Fields) -> list[Any]:
        cells = [fields.get(name) for name in self.sources]
        return [*cells, earlier_error(fields)] if self.merges_errors else cells


@lru_cache(maxsize=16)
def apart_from(own: tuple[str, ...], kept: tuple[str, ...]) -> list[str]:
    """Return the input's column names, renamed where they clash with ours. An input often has its own `answer`."""
    ours = set(map(plain_name, own))
    taken = ours | set(map(plain_name, kept))
    names = []
    for name in kept:
        if plain_name(name) in ours:
            prefixes = chain([INPUT], (f"{INPUT}_{number}" for number in count(2)))
            name = next(new for prefix in prefixes if plain_name(new := f"{prefix}.{name}") not in taken)
            taken.add(plain_name(name))
        names.append(name)
    return names


def _plain(cell: Any) -> Any:
    """Return the value of a cell, which from Parquet to Parquet is an Arrow array of one."""
    return cell.to_pylist()[0] if hasattr(cell, "to_pylist") else cell
