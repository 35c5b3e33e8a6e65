"""Which columns of a CSV file hold numbers or booleans, and a cell's value by its column's type."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, Literal

from forebay.tables.records import is_among, plain_name

ColumnType = Literal["point", "comma", "boolean", "mixed"]
"""A column has numbers with a point or a comma, booleans, or too much of a mix to tell. Any other is text."""

NO_TYPES: Mapping[str, ColumnType] = MappingProxyType({})

_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_TRUE = "true yes wahr vrai verdadero vero verdadeiro waar ja oui y t"
_FALSE = "false no falsch faux falso onwaar nein non n f"
_BOOLEANS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
# A leading zero makes it a code, and 007 is not 7.
_NUMBER = r"[-+]?(?=POINT?\d)(0|[1-9]\d*|[1-9]\d{0,2}(?:GROUP\d{3})+)?(POINT\d*)?([eE][-+]?\d{1,2})?"
_NUMBERS = {
    kind: re.compile(_NUMBER.replace("POINT", point).replace("GROUP", f"[{group}'\u2019\u00a0\u202f ]"), re.ASCII)
    for kind, point, group in (("point", r"\.", ","), ("comma", ",", "."))
}
_CURRENCY = re.compile(r"[$€£¥₹]\s?(?=[-\d.])|\s?[$€£¥₹]$")
_LONGEST = 60


class ColumnTypes:
    """Learns the types from all of a file's rows, so that a row's prompt does not depend on where a run starts."""

    def __init__(self, names: Collection[str] | None, *, prefers_comma: bool) -> None:
        """`names` is None for all columns. Files with semicolons come from where the decimal mark is a comma."""
        self._names = None if names is None or prefers_comma else set(map(plain_name, names))
        self._prefers_comma = prefers_comma
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, fields: Mapping[str, Any]) -> None:
        for name, cell in fields.items():
            if (self._names is None or is_among(name, self._names)) and isinstance(cell, str) and not is_missing(cell):
                counts = self._counts[plain_name(name)]
                counts["all"] += 1
                if len(cell) <= _LONGEST:
                    kinds = [kind for kind in ("point", "comma", "boolean") if value_of(cell, kind) is not None]
                    counts.update(kinds)
                    counts["of any type"] += bool(kinds) or cell.strip().isdecimal()
                    counts["letters"] += len(cell.strip()) == 1 and cell.strip().isalpha()
                    counts["F"] += cell.strip() == "F"
                    counts["true"] += value_of(cell, "boolean") is True
                    counts["with a point"] += "." in cell

    def settle(self) -> dict[str, ColumnType]:
        """Return the type of each column that is not text, by its plain name."""
        columns = self._counts.values()
        marks = {
            "point" if each["point"] > each["comma"] else "comma"
            for each in columns
            if each["point"] != each["comma"] and max(each["point"], each["comma"]) == each["all"]
        }
        return {name: kind for name, counts in self._counts.items() if (kind := self._type_of(counts, marks))}

    def _type_of(self, counts: Counter[str], marks: set[str]) -> ColumnType | None:
        """Return a column's type. `marks` are the decimal marks that other columns clearly use."""
        kinds: tuple[ColumnType, ...] = ("point", "comma", "boolean")
        # Among other letters, or with no T or Y beside it, F is a sex or a grade, and N a direction.
        if counts["letters"] > counts["boolean"] or (counts["letters"] and not counts["true"] and counts["F"]):
            counts["boolean"] = 0
        # A stray word or #DIV/0! fails alone, where a cell of another type or a code casts doubt on all.
        fitting = [kind for kind in kinds if counts[kind] == counts["of any type"] and 2 * counts[kind] > counts["all"]]
        if len(fitting) > 1 and len(marks) == 1:
            return "comma" if "comma" in marks else "point"
        if len(fitting) > 1 and self._prefers_comma:
            # There 1.234 is a thousand or so to a spreadsheet, and one or so to a program.
            return "mixed" if counts["with a point"] else "comma"
        if fitting:
            return fitting[0]
        return "mixed" if 2 * max(counts[kind] for kind in kinds) >= counts["all"] else None


def is_missing(cell: str) -> bool:
    return len(cell) <= _LONGEST and cell.strip().casefold() in _MISSING


def value_of(cell: str, kind: str) -> int | float | bool | None:
    """Return the cell's value by its column's type, or None if the cell is not of that type."""
    if len(cell) > _LONGEST:
        return None
    text = cell.strip()
    if kind == "boolean":
        return _BOOLEANS.get(text.casefold())
    if (bare := text.removesuffix("%")) != text:
        share = None if "%" in bare else value_of(bare, kind)
        return None if share is None else float(f"{share / 100:.15g}")
    text = _CURRENCY.sub("", text, 1)
    if not (kind in _NUMBERS and (found := _NUMBERS[kind].fullmatch(text))):
        return None
    whole, fraction, exponent = re.sub(r"\D", "", found[1] or "0"), found[2], found[3] or ""
    sign = "-" if text[0] == "-" else ""
    return float(f"{sign}{whole}.{(fraction or '.')[1:]}{exponent}") if fraction or exponent else int(sign + whole)
