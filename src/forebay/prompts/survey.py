"""The first reading of a file, which finds all that would stop the run before anything is sent."""

import hashlib
from dataclasses import dataclass

from forebay.errors import InputError
from forebay.prompts.recipe import Recipe
from forebay.tables.reading import Table
from forebay.tables.records import find, missing_columns

MOST_COLUMNS = 16_384
"""As many as a spreadsheet has."""


@dataclass(frozen=True)
class Survey:
    count: int
    last_line: int
    """These two are of the rows within the limit."""
    digest: str
    columns: list[str]


def survey(table: Table, recipe: Recipe, limit: int | None = None) -> Survey:
    """The digest is of the whole, so that a run with no limit goes on from a trial."""
    digest = hashlib.sha256()
    count = last_line = 0
    columns: dict[str, None] = {}
    for record in table.records():
        digest.update(record.content)
        if limit is None or count < limit:
            count, last_line = count + 1, record.line
        if not columns.keys() >= record.fields.keys():
            columns |= dict.fromkeys(record.fields)
            if len(columns) > MOST_COLUMNS:
                raise InputError(f"{table.name}, {record.place}: the file has more than {MOST_COLUMNS:,} columns")
    if not count:
        raise InputError(f"{table.name} has no rows")
    table.check_encoding()
    if columns:
        _check_columns(table, recipe, columns)
    whole = hashlib.sha256(f"{digest.hexdigest()} {recipe.fingerprint}".encode(errors="surrogatepass"))
    return Survey(count, last_line, whole.hexdigest(), list(columns))


def _check_columns(table: Table, recipe: Recipe, columns: dict[str, None]) -> None:
    missing = [name for name in recipe.required if find(columns, name) is None]
    advice = ""
    if not recipe.template and "prompt" in missing:
        if find(columns, "messages") or find(columns, "body"):
            missing.remove("prompt")
        else:
            advice = " Make the prompt with --template '{{ COLUMN }}'."
    if missing:
        raise InputError(f"{table.name} {missing_columns(missing, columns)}{advice}")
