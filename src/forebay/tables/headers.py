"""Finding the header of a CSV or TSV file, and with it the delimiter."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile

from forebay.errors import InputError
from forebay.tables.records import Layout, missing_columns, plain_name

SEARCHED_LINES = 60
DELIMITERS = ",;\t|"
ONE_COLUMN = "\ud800"
"""The delimiter of a file with one column, whose commas are text. No decoded file holds it."""

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE)
_LONGEST_HEADER = 2**20
_MOST_ROW_LIKE_TITLES = 3
_LONGEST_TITLE = 8
"""The most lines of title that may stand above the header."""

Line = tuple[int, str]


@dataclass(frozen=True)
class Header:
    cells: tuple[str, ...]
    delimiter: str
    line: int = 0
    last_line: int = 0
    """The line on which the header ends, since a name may have a line break in it."""

    @cached_property
    def names(self) -> list[str]:
        """The names of the columns, no two the same. A column with no name is `column_N`."""
        seen: Counter[str] = Counter()
        names = []
        for number, cell in enumerate(self.cells, 1):
            name = cell.strip() or f"column_{number}"
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name}.{number}")
        return names

    @cached_property
    def width(self) -> int:
        """The number of its cells, without the empty ones that a spreadsheet leaves at the end."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=1)

    @cached_property
    def plain_names(self) -> set[str]:
        return {plain_name(cell) for cell in self.cells} - {""}

    @cached_property
    def first_words(self) -> list[str]:
        return [name.partition("_")[0] for name in self.plain_names]

    @cached_property
    def is_spaced(self) -> bool:
        """Whether a space belongs to the delimiter, as in `id, prompt`."""
        return len(self.cells) > 1 and [cell[:1] == " " for cell in self.cells] == [False] + [True] * (
            len(self.cells) - 1
        )

    def fits(self, layout: Layout) -> bool:
        return not self.lacks(layout)

    def is_table_like(self, layout: Layout) -> bool:
        """Whether it has several names, and is not prose such as "Be brief, prompt"."""
        return len(self.plain_names) > 1 and (not self.is_spaced or self.has_optional(layout))

    def has_optional(self, layout: Layout) -> bool:
        return not self.plain_names.isdisjoint(map(plain_name, layout.optional))

    def goes_on_from(self, earlier: "Header", layout: Layout) -> bool:
        """Return whether it heads a file that was joined to that one. One name in common may be a row's value."""
        shared = len(self.plain_names & earlier.plain_names)
        # With one column, only a header that no row is likely to equal.
        return self.fits(layout) and (shared > 1 or self.plain_names == earlier.plain_names == {"prompt"})

    def lacks(self, layout: Layout) -> list[str]:
        """Return the required columns that it has not. `answer.score` will do for `answer`."""
        absent = [name for name in layout.required if plain_name(name) not in self.plain_names]
        return [
            name for name in absent if not any(each.startswith(f"{plain_name(name)}.") for each in self.plain_names)
        ]


def separator_of(line: str) -> str | None:
    """Return the delimiter that a first line such as `sep=;` names for Excel."""
    found = _SEPARATOR_LINE.match(line) if len(line) < 1000 else None
    return found[1] if found and found[1] != '"' else None


def readings(lines: Sequence[Line], delimiters: Iterable[str]) -> list[Header]:
    """Return the first line read as a header by each delimiter, the widest first."""
    number, found = lines[0][0], {}
    for delimiter in delimiters:
        reader = csv.reader((text[:_LONGEST_HEADER] for _, text in lines), delimiter=delimiter)
        try:
            cells = tuple(_unquoted(cell) for cell in next(reader))
        except csv.Error:
            continue
        header = Header(cells, delimiter if len(cells) > 1 else ONE_COLUMN, number, number + reader.line_num - 1)
        found[cells] = header
    return sorted(found.values(), key=lambda header: -len(header.cells))


def fitting(head: Sequence[Line], layout: Layout) -> Iterator[Header]:
    """Return the lines that have every required column, each by its widest reading."""
    for headers in _candidates(head, layout):
        yield from islice((header for header in headers if header.fits(layout)), 1)


def _choose(name: str, head: Sequence[Line], layout: Layout) -> Header:
    """Return the first line that fits, unless it is a title that happens to hold a column's name."""
    others = fitting(head, layout)
    if (first := next(others, None)) is None:
        raise _not_found(name, head, layout)
    row_starts = _row_starts(head, first)
    for other in others:
        if other.line not in row_starts:
            continue
        if other.line > first.line + _LONGEST_TITLE or not other.is_table_like(layout):
            continue
        has_sign = other.has_optional(layout)
        if len(first.plain_names) == 1 and (has_sign or len(first.cells) > 1):
            return other
        is_rival = layout.required and (has_sign or len(other.cells) != len(first.cells))
        if is_rival and not other.goes_on_from(first, layout):
            raise InputError(f"{name}: line {first.line} or line {other.line} may be the header. Pass --header-line.")
    return first


def _row_starts(head: Sequence[Line], header: Header) -> set[int]:
    """Return the lines on which rows would start under that header. The others are inside quoted cells."""
    below = [line for line in head if line[0] > header.last_line]
    reader, ends = csv.reader((text for _, text in below), delimiter=header.delimiter), [0]
    with suppress(csv.Error):
        ends += (reader.line_num for _ in reader)
    return {below[end][0] for end in ends if end < len(below)}


def find_header(name: str, head: Sequence[Line], layout: Layout) -> Header:
    """Return the header. It raises InputError if there is none, or if there is more than one way to read the file."""
    header = _choose(name, head, layout)
    place = f"{name}, line {header.line}"
    rivals = readings([line for line in head if line[0] >= header.line], _delimiters(head, layout))
    if sum(rival.fits(layout) and len(rival.cells) == len(header.cells) for rival in rivals) > 1:
        raise InputError(f"{place}: the header can be split at more than one character. Pass --delimiter.")
    for wanted in (*layout.required, *layout.optional):
        alike = [cell.strip() for cell in header.cells if plain_name(cell) == plain_name(wanted)]
        if len(alike) > 1 and alike.count(wanted) != 1:
            raise InputError(f"{place}: {len(alike)} columns are called {wanted!r}. Rename all but one.")
    above = [text.split(header.delimiter) for number, text in head if number < header.line]
    row_like = sum(len(cells) == len(header.cells) and all(map(str.strip, cells)) for cells in above)
    if row_like > _MOST_ROW_LIKE_TITLES and layout.header_line is None:
        raise InputError(
            f"{place} looks like the header, but the lines above it look like rows. "
            f"If they are not, pass --header-line {header.line}."
        )
    return header


def _candidates(head: Sequence[Line], layout: Layout) -> Iterator[list[Header]]:
    delimiters = _delimiters(head, layout)
    for index, (number, text) in enumerate(head):
        if text.strip(DELIMITERS + ' "\n') and not separator_of(text) and layout.header_line in (None, number):
            yield readings(head[index:], delimiters)


def _delimiters(head: Sequence[Line], layout: Layout) -> str:
    # After a quote, it may be a line of a cell.
    unquoted = takewhile(lambda text: '"' not in text or separator_of(text), (text for _, text in head[:5]))
    return layout.delimiter or next(filter(None, map(separator_of, unquoted)), DELIMITERS)


def _unquoted(cell: str) -> str:
    """Take off quotes that come after a space, which the csv module does not see as quotes."""
    bare = cell.strip()
    return cell.replace(bare, bare[1:-1]) if len(bare) > 1 and bare[0] == bare[-1] == '"' else cell


def _not_found(name: str, head: Sequence[Line], layout: Layout) -> InputError:
    headers = [header for each in _candidates(head, layout) for header in each]
    if not headers:
        return InputError(
            f"{name} has no header on line {layout.header_line}" if layout.header_line else f"{name} has no rows"
        )
    likeliest = min(headers, key=lambda header: (len(header.lacks(layout)), len(header.plain_names) < 2, header.line))
    missing, present = likeliest.lacks(layout), likeliest.names
    advice = "If that is not the header, pass --header-line or --delimiter." if layout.has_flags else ""
    if missing == ["prompt"]:
        advice = f"Make the prompt with --template '{{{{ COLUMN }}}}', or take whole lines with --format text. {advice}"
    if layout.format == "xlsx":
        advice = advice.replace(" or --delimiter", " or --sheet").replace(
            ", or take whole lines with --format text", ""
        )
    return InputError(f"{name}, line {likeliest.line}: the header {missing_columns(missing, present)} {advice}".strip())
