"""The scores as two tables, for the terminal and the report alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from forebay.humanize import counted

Figures = dict[str, Any]

_SHARES = {"precision": "Precision", "recall": "Recall", "f1": "F1"}


class Summary(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def of_runs(runs: Sequence[Figures]) -> Summary:
    header = ["Run", "Documents", "All right", "Failed", "Accuracy", *_SHARES.values(), "Documents/min"]
    rows = [
        [
            run["output"] if len(runs) == 1 else f"{number}: {run['output']}",
            *(f"{count:,}" for count in (run["documents"], run["all_right"], run["failed"] + run["missing"])),
            *(_percent(run[name]) for name in ("accuracy", *_SHARES)),
            "-" if run["documents_a_minute"] is None else f"{run['documents_a_minute']:,.1f}",
        ]
        for number, run in enumerate(runs, 1)
    ]
    return Summary(header, rows)


def of_fields(runs: Sequence[Figures]) -> Summary:
    labels = [""] if len(runs) == 1 else [f" {number}" for number in range(1, len(runs) + 1)]
    header = ["Field", "Values", *(f"{title}{label}" for label in labels for title in _SHARES.values())]
    rows = []
    for name in {name: None for run in runs for name in run["fields"]}:
        fields = [run["fields"].get(name, {}) for run in runs]
        shares = (_percent(field.get(share)) for field in fields for share in _SHARES)
        rows.append([name, f"{fields[0].get('expected', 0):,}", *shares])
    return Summary(header, rows)


def notices(runs: Sequence[Figures]) -> list[str]:
    found = []
    for run in runs:
        if run["missing"]:
            found.append(
                f"{run['output']} has no record of {counted(run['missing'], 'document')}, whose values count as missed."
            )
        if run["unscored"]:
            found.append(
                f"{run['output']} has {counted(run['unscored'], 'document')} with no known values, left out here."
            )
        if never := [name for name, field in run["fields"].items() if not field["extracted"]]:
            found.append(
                f"{run['output']} has no value at all for {', '.join(never[:10])}. Does its schema have that name?"
            )
        found += run["remarks"]
    return found


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
