"""All that an extraction does with a user's schema. A decoder runs it, since a schema can make it take for ever."""

from typing import Any

from forebay.bounds import OutOfTime, cpu_time_limit
from forebay.documents import merging
from forebay.schemas.checking import CHECK_SECONDS, TOO_SLOW, Json, Misfit, Schema


def run(step: str, schema: Json, arguments: list[Any]) -> Json:
    """Return the step's `value`, or the code and reason of its `misfit`."""
    try:
        return {"value": _STEPS[step](Schema("", schema), *arguments)}
    except Misfit as misfit:
        return {"misfit": [str(misfit), misfit.code]}
    except (OutOfTime, MemoryError, RecursionError):
        return {"misfit": [f"the schema takes more than {CHECK_SECONDS} s, or too much memory, to apply", TOO_SLOW]}


def _for_one_page(schema: Schema) -> Json:
    with cpu_time_limit(CHECK_SECONDS):
        return merging.for_one_page(schema).json


def _merge(schema: Schema, answers: list[Any]) -> Json:
    merger = merging.Merger(schema)
    with cpu_time_limit(CHECK_SECONDS):
        return {"data": merger.merge(answers), "conflicts": merger.conflicts, "found_on": merger.found_on}


_STEPS: dict[str, Any] = {"read": Schema.read, "for_one_page": _for_one_page, "merge": _merge}
