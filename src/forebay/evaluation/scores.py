"""Precision, recall and F1 of a run, by field."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from forebay.documents.merging import Merger
from forebay.evaluation.comparing import Conventions, Judge
from forebay.evaluation.inputs import TYPE_FIELD, ExtractedRun, Known, Truth
from forebay.evaluation.matching import Pair, pairs
from forebay.schemas.checking import Schema
from forebay.tables.cells import as_text


@dataclass
class Tally:
    right: int = 0
    expected: int = 0
    extracted: int = 0
    compared: int = 0
    """The number of places where either side has a value. That both have none counts for nothing."""

    def add(self, pair: Pair, *, is_right: bool) -> None:
        self.right += is_right
        self.expected += pair.expected is not None
        self.extracted += pair.got is not None
        self.compared += 1

    def figures(self) -> dict[str, Any]:
        """Return the figures to report. A share of nothing is None."""
        return {
            "precision": _share(self.right, self.extracted),
            "recall": _share(self.right, self.expected),
            "f1": _share(2 * self.right, self.expected + self.extracted),
            "expected": self.expected,
            "extracted": self.extracted,
            "right": self.right,
        }


@dataclass
class Score:
    run: ExtractedRun
    documents: int = 0
    failed: int = 0
    missing: int = 0
    remarks: list[str] = field(default_factory=list)
    overall: Tally = field(default_factory=Tally)
    fields: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    mistakes: dict[str, list[Pair]] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        return {
            "output": self.run.name,
            "documents": self.documents,
            "failed": self.failed,
            "missing": self.missing,
            "unscored": len(self.run.records) - (self.documents - self.missing),
            "all_right": self.documents - len(self.mistakes),
            "accuracy": _share(self.overall.right, self.overall.compared),
            **self.overall.figures(),
            "remarks": self.remarks,
            "documents_a_minute": self.run.documents_a_minute,
            "fields": {name: tally.figures() for name, tally in self.fields.items()},
        }


def score(run: ExtractedRun, truth: Truth, conventions: Conventions) -> Score:
    """Return the run's score. A document that failed, or has no record, has missed all its values."""
    result = Score(run, len(truth.by_file))
    compared: list[tuple[str, Pair]] = []
    for name, known in truth.by_file.items():
        record = run.records.get(name, {})
        result.missing += not record
        result.failed += bool(record.get("error"))
        if not record or record.get("error"):
            result.mistakes[name] = []
        typed = [Pair(TYPE_FIELD, as_text(known.type), record.get("type"))] if known.type else []
        found = [*typed, *pairs(known.data, _data_of(record, known))]
        compared += ((name, pair) for pair in found if pair.expected is not None or pair.got is not None)
    judge = Judge([pair for _, pair in compared], conventions, expects_point=truth.delimiter == ",")
    for name, pair in compared:
        is_right = judge.is_right(pair, name)
        for tally in (result.overall, result.fields[pair.field]):
            tally.add(pair, is_right=is_right)
        if not is_right:
            result.mistakes.setdefault(name, []).append(pair)
    result.remarks = list(judge.remarks.values())
    return result


def _data_of(record: dict[str, Any], known: Known) -> Any:
    """Return a document's extracted data in the same shape as its known values."""
    data = record.get("data")
    if record.get("keeps_pages") and isinstance(data, list) and isinstance(known.data, dict):
        data = Merger(Schema("", {})).merge(data)
    # A plain column `type` is the document's, unless the schema has such a field.
    return {"type": record.get("type")} | data if isinstance(data, dict) and isinstance(known.data, dict) else data


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
