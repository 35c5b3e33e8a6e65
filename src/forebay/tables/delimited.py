"""Reads CSV and TSV files."""

import csv
import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from forebay.errors import InputError
from forebay.files.text import LONGEST_LINE, TextFile
from forebay.humanize import counted
from forebay.tables import headers
from forebay.tables.broken_rows import Split, starts_alike, with_halves_failed
from forebay.tables.cells import is_own_header, unguarded
from forebay.tables.headers import ONE_COLUMN, Header, Line
from forebay.tables.records import Layout, Record, damage_in, is_fence

logger = logging.getLogger(__name__)

_MARKS = "\ufeff\x1a"
_LOOKED_AT = 2**22
"""The header is looked for in this many characters."""
_LONGEST_JOINED_HEADER = 2**16
_NO_QUOTES = "If quotes are plain text in this file, pass --no-quotes."


def head_of(file: TextFile, layout: Layout) -> list[Line]:
    head, size = [], 0
    skipped = (layout.header_line or 1) - 1
    for number, text in islice(file.whole_lines(), skipped, skipped + headers.SEARCHED_LINES):
        head.append((number, text.lstrip(_MARKS)))
        if (size := size + len(text)) > _LOOKED_AT:
            break
    return head


class Delimited:
    def __init__(self, file: TextFile, layout: Layout) -> None:
        # The limit is the whole process's, and 128 KiB unless it is raised.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_LINE))
        self._file, self._layout = file, layout
        head = head_of(file, layout)
        first = headers.readings(head, headers.DELIMITERS) if head else []
        if first and is_own_header(first[0].names):
            # Answers may look like anything.
            head = [line for line in head if line[0] <= first[0].last_line]
        self._header = headers.find_header(file.name, head, layout)
        above = [text for number, text in head if number < self._header.line and not headers.separator_of(text)]
        titles = {text for text in above if text.strip(headers.DELIMITERS + ' "\n') and not is_fence(text)}
        if titles:
            logger.warning(
                "The header is on line %d of %s. What is above it is left out.", self._header.line, file.name
            )
        # With one column, a row may well equal a title.
        self._titles = titles if len(self._header.cells) > 1 else set()
        self._has_remarked = False
        self.delimiter = self._header.delimiter

    def __call__(self) -> Iterator[Record]:
        reading = _Reading(self._file, self._layout, self._header, self._titles)
        if self._layout.takes_short_rows:
            yield from (row.record for row in reading)
        else:
            advice = ". If they are rows of their own, pass --short-rows" if self._layout.has_flags else ""
            yield from with_halves_failed(reading, advice)
        if reading.left_out and not self._has_remarked:
            others = f" and {reading.left_out - 1:,} more" if reading.left_out > 1 else ""
            place = f"{self._file.name}, line {reading.first_left_out}{others}"
            logger.warning("%s: left out as the header or title of a joined file.", place)
        self._has_remarked = True


class _Reading:
    def __init__(self, file: TextFile, layout: Layout, header: Header, titles: set[str]) -> None:
        self._file, self._layout, self._header, self._titles = file, layout, header, titles
        self._is_own = is_own_header(header.names)
        self._endings: dict[int, str] = {}
        """The line endings of the present row, where they have a carriage return that belongs to a cell."""
        lines = map(self._noted, file.whole_lines(keeps_endings=True)) if self._is_own else file.whole_lines()
        self._lines = islice(lines, header.last_line, None)
        self._put_back: deque[Line] = deque()
        self._spare = 4 * LONGEST_LINE
        """How many characters may yet be read twice. It keeps a file full of stray quotes from taking for ever."""
        self.left_out = self.first_left_out = 0

    def __iter__(self) -> Iterator[Split]:
        count = 0
        while line := self._next_line():
            number, text = line[0], line[1].lstrip(_MARKS)
            if is_fence(text):
                continue
            header = self._header_in(text, has_mark=text != line[1])
            if header or text in self._titles or headers.separator_of(text):
                self.left_out, self.first_left_out = self.left_out + 1, self.first_left_out or number
                self._header = header or self._header
                continue
            lines = [(number, text)]
            cells, problem = self._cells(lines)
            if problem or any(cell.strip() for cell in cells):
                count += 1
                record = self._record(Record(number, f"line {number}", f"row-{count}", problem=problem), cells)
                if self._is_own and not record.problem:
                    record = self._as_first_written(record, lines)
                ends_quoted = lines[-1][1].rstrip().endswith('"') and not cells[-1].rstrip().endswith('"')
                starts_quoted = text.startswith('"') and not cells[0].startswith('"')
                yield Split(record, cells, self._header.width, starts_quoted, ends_quoted)
            self._endings.clear()

    def _noted(self, line: Line) -> Line:
        number, text = line
        bare = text.rstrip("\r\n")
        self._endings[number] = text[len(bare) :]
        return number, bare + "\n" * (bare != text)

    def _as_first_written(self, record: Record, lines: list[Line]) -> Record:
        """Return a row of Forebay's own table with its carriage returns, and without the apostrophes that guard it."""
        fields = record.fields
        if len(lines) > 1:
            exact = [text.removesuffix("\n") + self._endings.get(number, "\n") for number, text in lines]
            fields = self._record(replace(record), next(self._reader(exact))).fields
        return record.revised(fields={unguarded(name): unguarded(cell) for name, cell in fields.items()})

    def _record(self, record: Record, cells: list[str]) -> Record:
        header = self._header
        named = zip(header.names, header.cells, cells, strict=False)
        record.fields = {name: cell for name, written, cell in named if written or cell}
        if not record.problem and any(cell.strip() for cell in cells[len(header.cells) :]):
            record.problem = (
                f"has {counted(len(cells), 'cell')} where the header has {len(header.cells)}. "
                f"A cell with {header.delimiter!r} in it needs quotes around it"
            )
        record.problem = record.problem or damage_in("".join(cells))
        return record

    def _next_line(self) -> Line | None:
        line = self._put_back.popleft() if self._put_back else next(self._lines, None)
        if line and line[1].rfind("\ufeff") > 0:
            # A file with no last line break, and the next one joined to it.
            row, mark, rest = line[1].rpartition("\ufeff")
            if self._header_in(rest, has_mark=True):
                self._put_back.appendleft((line[0], mark + rest))
                return line[0], row
        return line

    def _header_in(self, text: str, *, has_mark: bool) -> Header | None:
        """Return the header that a row is, if it is one. Joined files repeat theirs, perhaps with other columns."""
        if len(text) > _LONGEST_JOINED_HEADER:
            return None
        # Most rows are ruled out by this, which is far quicker than splitting them in every way.
        folded = text.casefold()
        if sum(word in folded for word in self._header.first_words) < min(2 - has_mark, len(self._header.first_words)):
            return None
        delimiters = self._layout.delimiter or sorted({*headers.DELIMITERS, self._header.delimiter})
        for header in headers.readings([(0, text)], delimiters):
            if self._is_own and not is_own_header(header.names):
                continue
            is_marked = has_mark and header.fits(self._layout) and header.plain_names & self._header.plain_names
            if is_marked or header.goes_on_from(self._header, self._layout):
                return header
        return None

    def _cells(self, lines: list[Line]) -> tuple[list[str], str | None]:
        """Return the cells of the row that starts with the one line given, and add its further lines to that."""
        number, text = lines[0]
        if '"' not in text or self._layout.quotes is False:
            return self._split(text), None
        further: list[Line] = []
        try:
            cells = next(self._reader(self._from(text, further), strict=True))
        except csv.Error:
            return self._with_stray_quote(number, text, further)
        if further and self._are_plain_rows([text, *(each for _, each in further)]):
            raise InputError(
                f"{self._file.name}, lines {number} to {further[-1][0]}: these are either one row with a quoted "
                "line break, or several rows with stray quotes. "
                + ("Pass --quotes for the first, or --no-quotes." if self._layout.has_flags else "Save it as .xlsx.")
            )
        if len(text) + sum(len(each) for _, each in further) > LONGEST_LINE + 1:
            raise self._file.too_long(number)
        lines += further
        return cells, None

    def _from(self, first: str, further: list[Line]) -> Iterator[str]:
        """Yield the lines of one row, for as long as the csv module asks for more."""
        yield first
        size = len(first)
        while size <= LONGEST_LINE and (line := self._next_line()):
            further.append(line)
            size += len(line[1])
            yield line[1]

    def _with_stray_quote(self, number: int, text: str, further: list[Line]) -> tuple[list[str], str | None]:
        """Fail a row that has a stray quote. It fails alone only if the lines that it swallowed are plainly rows."""
        width, size = len(self._header.cells), sum(len(each) for _, each in further)
        self._spare -= size
        widths = (len(next(self._reader([each]))) for _, each in further if each.strip())
        if further and (width == 1 or self._spare < 0 or any(each != width for each in widths)):
            if len(text) + size > LONGEST_LINE:
                raise self._file.too_long(number, f", or a quote is never closed. {_NO_QUOTES}")
            raise InputError(
                f"{self._file.name}, line {number}: a quote opens here and is not closed where a cell ends, "
                f"so there is no telling where the row ends. Mend it. {_NO_QUOTES}"
            )
        self._put_back.extendleft(reversed(further))
        cells = self._split(text)
        # Most programs that write tabs quote nothing.
        if self._header.delimiter in ("\t", ONE_COLUMN) and not self._layout.quotes and len(cells) == width:
            return cells, None
        return cells, 'has a stray quote. A cell with a quote in it needs quotes around it, and "" for each inside'

    def _are_plain_rows(self, lines: list[str]) -> bool:
        delimiter, gaps = self._header.delimiter, len(self._header.cells) - 1
        if self._layout.quotes or self._is_own or not gaps:
            return False
        if not all(line.count(delimiter) == gaps and line[0] != delimiter for line in lines):
            return False
        # Programs that write commas do quote, and prose has commas, so there the lines also have to start alike.
        firsts = [line.partition(delimiter)[0] for line in lines]
        return delimiter == "\t" or all(starts_alike(firsts[0], other) for other in firsts[1:])

    def _split(self, text: str) -> list[str]:
        cells = text.rstrip("\n\x1a").split(self._header.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self._header.is_spaced else cells

    def _reader(self, lines: Iterator[str] | list[str], *, strict: bool = False) -> Iterator[list[str]]:
        header = self._header
        return csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=strict)
