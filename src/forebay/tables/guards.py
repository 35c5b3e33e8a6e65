"""The apostrophe that keeps a spreadsheet from running a CSV cell as a formula, and taking it off again."""

import re
from collections.abc import Collection

# A cell that has apostrophes of its own there gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*+([\t\r]|\s*+[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"-\d++([.,]\d++)?")


def guarded(text: str) -> str:
    return f"'{text}" if _needs_guard(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


def is_own_header(names: Collection[str]) -> bool:
    """Return whether these are the columns of a table that `forebay run` or `forebay extract` wrote."""
    stems = {name.partition(".")[0] for name in names}
    return {"custom_id", "answer", "error"} <= stems or {"file", "data", "error"} <= stems


def _needs_guard(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
