"""A run's results as a table of the kind that its input was."""

from collections.abc import Callable
from typing import Any

from forebay.batch.rows.columns import ResultColumns
from forebay.batch.rows.run import RowBatch
from forebay.frames.column import compact, typed
from forebay.frames.kinds import Frame
from forebay.schemas.checking import Json
from forebay.tables.records import find
from forebay.tables.results import EARLIER_ERROR, ERROR, FACTS, KeptColumns, earlier_error, is_results

_COUNT = {"type": "integer"}
_TEXT = {"type": "string"}
_CALL = {"id": _TEXT, "type": _TEXT, "function": {"type": "object", "properties": {"name": _TEXT, "arguments": _TEXT}}}


def table_of_results(
    frame: Frame, batch: RowBatch | None, own: ResultColumns, *, keeps_columns: bool, say: Callable[[str], None]
) -> Any:
    """Return the rows that were run, in order, with their results in more columns. With no batch it has no rows."""
    cells: dict[str, list[Any]] = {name: [] for name in own.names}
    positions = []
    for result in batch.journal.in_order() if batch else ():
        if batch and result["line"] <= batch.summary.last_line:
            positions.append(result["line"] - 1)
            for values, cell in zip(cells.values(), own.cells(result), strict=True):
                values.append(compact(cell))
    columns = frame.columns if keeps_columns else []
    if _fields_are_all(own) and not is_results(columns) and find(dict.fromkeys(columns), own.name) is not None:
        # The fields have all of the answer, so the input's column need not give up its name.
        del cells[own.name]
    kept = KeptColumns(columns, cells, replaces_id=False)
    for old, new in kept.renamed.items():
        if old != new:
            advice = f" Pass --as NAME to give the answers another name than {own.name!r}." * old.startswith(own.name)
            say(f"The input's column {old!r} is {new!r} in the result.{advice}")
    if kept.merges_errors:
        errors = list(map(earlier_error, frame.rows([name for name in (ERROR, EARLIER_ERROR) if name in columns])))
        cells = {EARLIER_ERROR: [errors[position] for position in positions]} | cells
    shapes = _shapes_of(own, embeds=bool(batch and batch.options.embeds))
    resolve = own.schema.resolved if own.schema else lambda shape: shape or {}
    added = {
        name: typed(values, shapes.get(name), resolve, keeps_objects=frame.keeps_objects)
        for name, values in cells.items()
    }
    return frame.extended(positions, kept.renamed, added)


def _fields_are_all(own: ResultColumns) -> bool:
    whole = own.schema.resolved(own.schema.json) if own.schema else {}
    return bool(own.fields) and whole.get("additionalProperties", False) is False and "patternProperties" not in whole


def _shapes_of(own: ResultColumns, *, embeds: bool) -> dict[str, Json]:
    """Return the JSON Schema of each column, by which it has its type also where it has no value."""
    whole: Json = own.schema.resolved(own.schema.json) if own.schema else {"type": "vector"} if embeds else {}
    fields = {f"{own.name}.{name}": whole["properties"][name] for name in own.fields}
    calls = {"type": "array", "items": {"type": "object", "properties": _CALL}}
    return {own.name: whole, **fields, **dict.fromkeys(FACTS[1:], _COUNT), "tool_calls": calls}
