"""Whether an extracted value is the known one, by its field's type and the conventions of its column."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from forebay.errors import InputError
from forebay.evaluation import values
from forebay.evaluation.matching import Pair

_READERS: dict[str, Callable[[Any], dict[bool, Any]]] = {"date": values.dates_in, "number": values.amounts_in}
_FLAGS = {"date": "--day-first or --month-first", "number": "--decimal-comma or --decimal-point"}


@dataclass(frozen=True)
class Conventions:
    """What the user has said about `03/04/2024` and `1,234`."""

    day_first: bool | None = None
    decimal_comma: bool | None = None


class Judge:
    """Decides whether extracted values are right. It learns how to read each field from all the pairs of a run.

    Extracted values have passed their schema, so they show its types: a number is a JSON number, and a date is ISO.
    """

    def __init__(self, pairs: Sequence[Pair], conventions: Conventions, *, expects_point: bool) -> None:
        """`expects_point` holds where neither a flag nor any value tells the decimal mark."""
        self._given = {"date": conventions.day_first, "number": conventions.decimal_comma}
        self._fallback = {"date": None, "number": False if expects_point else None}
        texts: defaultdict[str, list[str]] = defaultdict(list)
        for pair in pairs:
            if isinstance(pair.got, str):
                texts[pair.field].append(pair.got)
        self._types_of_texts = {field: _type_of_texts(column) for field, column in texts.items()}
        types = {pair.field: self._type_of(pair) for pair in pairs if pair.got is not None}
        self._ways: defaultdict[tuple[str, ...], set[bool]] = defaultdict(set)
        """How the values that can be read in only one way are written, in each column and in all of a type."""
        for pair in pairs:
            if (kind := types.get(pair.field, "text")) in _READERS:
                for side, value in (("known", pair.expected), ("extracted", pair.got)):
                    if value is not None and len(ways := _READERS[kind](value)) == 1:
                        self._ways[side, kind].update(ways)
                        self._ways[side, kind, pair.field].update(ways)
        self.remarks: dict[str, str] = {}
        """For a field, why some of its values may count as wrong through no fault of the model."""

    def is_right(self, pair: Pair, file: str) -> bool:
        """Return whether the pair matches. It raises InputError if that depends on a convention that is not known."""
        known, got, kind = pair.expected, pair.got, self._type_of(pair)
        if known is None or got is None:
            return False
        if kind == "boolean":
            return values.truth_in(known) is got
        if isinstance(got, str) and values.plain(known) == values.plain(got):
            return True
        place = f"The known {pair.field} of {file}, {str(known)[:60]!r},"
        if kind == "text":
            self._check_text(pair, place)
            return False
        currencies = values.currencies_of(known), values.currencies_of(got)
        if all(currencies) and currencies[0].isdisjoint(currencies[1]):
            return False
        meant, read = (
            self._meanings(known, "known", kind, pair.field),
            self._meanings(got, "extracted", kind, pair.field),
        )
        if not meant:
            self.remarks.setdefault(pair.field, f"{place} is no {kind}, so no answer can match it.")
        if meant & read and len(meant | read) > 1:
            raise InputError(
                f"{place} against {str(got)[:60]!r}, can be read in two ways, "
                f"and no other row settles it. Pass {_FLAGS[kind]}."
            )
        return bool(meant & read)

    def _type_of(self, pair: Pair) -> str:
        if isinstance(pair.got, int | float):
            return "boolean" if isinstance(pair.got, bool) else "number"
        return self._types_of_texts.get(pair.field, "text")

    def _meanings(self, value: Any, side: str, kind: str, field: str) -> set[Any]:
        readings = _READERS[kind](value)
        if len(readings) < 2:
            return set(readings.values())
        signs = [self._ways[each] for each in ((side, kind, field), ("known", kind, field), ("known", kind))]
        given, fallback = ({way} if way is not None else set() for way in (self._given[kind], self._fallback[kind]))
        return {readings[way] for way in next(filter(None, (given, *signs, fallback)), readings)}

    def _check_text(self, pair: Pair, place: str) -> None:
        if values.is_rounded_id(pair.expected):
            raise InputError(
                f"{place} has lost its digits in a spreadsheet. Type it again, in a column formatted as text."
            )
        if any(not set(read(pair.expected).values()).isdisjoint(read(pair.got).values()) for read in _READERS.values()):
            advice = "The field is text in its schema. If it is a number or a date, give it that type."
            self.remarks.setdefault(pair.field, f"{place} differs from {pair.got[:60]!r} only in its form. {advice}")


def _type_of_texts(texts: Iterable[str]) -> str:
    """Return the type of a field whose values are strings. Fields that were named without a type are such, too."""
    column = list(texts)
    if 2 * sum(map(values.is_plainly_a_date, column)) > len(column):
        return "date"
    return "number" if values.are_plainly_amounts(column) else "text"
