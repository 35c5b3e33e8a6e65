"""One HTML file, with the pages in it, that shows each page beside its wrong fields."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2 import Environment

from forebay.documents.decoders import Decoders
from forebay.documents.job import Unreadable, Wanted
from forebay.evaluation import summary
from forebay.evaluation.matching import Pair
from forebay.evaluation.scores import Score
from forebay.files.atomic import atomic_write, check_own
from forebay.tables.cells import as_text
from forebay.tables.records import value_of

MOST_PAGES = 1000
_PIXELS = 700_000


@dataclass
class Shown:
    file: str
    page: int
    mistakes: list[tuple[str, Pair]]
    """The wrong fields, each with the name of its run."""
    failures: list[tuple[str, str]]
    image: str = ""
    problem: str = ""


def check_report(path: Path) -> None:
    """Raise InputError if there is a file at the path that is no report."""
    head = Path(__file__).with_suffix(".html").read_bytes().partition(b"<style>")[0]
    check_own(path, "report", lambda start: start.startswith(head))


def write_report(path: Path, scores: Sequence[Score], folder: Path | None) -> None:
    figures = [score.figures() for score in scores]
    pages = sorted(_pages(scores), key=lambda page: (page.file, page.page))
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = as_text
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    with Decoders() as decoders, atomic_write(path) as file:
        parts = template.generate(
            tables=[summary.of_runs(figures), summary.of_fields(figures)],
            notices=summary.notices(figures),
            compares=len(scores) > 1,
            count=len(pages),
            most=MOST_PAGES,
            pages=(_with_image(page, scores, folder, decoders) for page in pages[:MOST_PAGES]),
        )
        file.writelines(part.encode(errors="backslashreplace") for part in parts)


def _pages(scores: Sequence[Score]) -> Iterator[Shown]:
    for name in {name for score in scores for name in score.mistakes}:
        by_page: defaultdict[int, list[tuple[str, Pair]]] = defaultdict(list)
        failures = []
        for score in scores:
            record = score.run.records.get(name, {})
            if error := record.get("error") if record else "it has no record":
                failures.append((score.run.name, as_text(error.get("message") if isinstance(error, dict) else error)))
            for pair in score.mistakes.get(name, ()):
                by_page[_page_of(pair, record)].append((score.run.name, pair))
        for page in {*by_page, *([1] if failures else [])}:
            yield Shown(name, page, by_page[page], failures if page == 1 else [])


def _page_of(pair: Pair, record: dict[str, Any]) -> int:
    """Return the page on which a value was read. One that was missed is shown with the first page."""
    if record.get("keeps_pages") and pair.field.startswith("[]"):
        return pair.item + 1
    try:
        return int(value_of(record["found_on"], pair.field.partition("[]")[0])[pair.item])
    except (LookupError, TypeError, ValueError):
        return 1


def _with_image(page: Shown, scores: Sequence[Score], folder: Path | None, decoders: Decoders) -> Shown:
    """Return a copy with the page's image, so that only one image is in memory at a time."""
    record = next((score.run.records[page.file] for score in scores if page.file in score.run.records), {})
    root = folder or (record or next(iter(scores[0].run.records.values()))).get("folder") or "."
    path = Path(str(root)) / str(record.get("file", page.file))
    try:
        if not path.is_file():
            return replace(page, problem=f"{path} is not there. If the documents have moved, pass --folder.")
        return replace(page, image=decoders.render(path, Wanted(page.page - 1, _PIXELS)).result().url)
    except (Unreadable, OSError, ValueError) as error:
        return replace(page, problem=f"It cannot be shown: {error.args[-1]}")
