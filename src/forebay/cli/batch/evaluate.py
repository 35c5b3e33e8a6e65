"""`forebay evaluate` scores extracted records against known values."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from forebay.cli import flags
from forebay.errors import InputError


def evaluate(
    outputs: Annotated[list[Path], Argument(metavar="OUTPUT...", help="Of forebay extract. Give two to compare them.")],
    truth: Annotated[
        Path, Option("--truth", metavar="FILE", help="The known values: a column file, and one for each field.")
    ],
    report: Annotated[
        Path | None, Option("--report", metavar="FILE", help="Write HTML that shows each page beside its wrong fields.")
    ] = None,
    folder: Annotated[
        Path | None, Option("--folder", metavar="FOLDER", help="Where the documents are, if they have moved.")
    ] = None,
    day_first: Annotated[bool | None, Option("--day-first/--month-first", help="How to read 03/04/2024.")] = None,
    decimal_comma: Annotated[bool | None, Option("--decimal-comma/--decimal-point", help="How to read 1,234.")] = None,
    encoding: flags.Encoding = None,
    sheet: flags.Sheet = None,
    as_json: flags.Json = False,
) -> None:
    """Score extracted records against known values, by field."""
    from forebay.evaluation import summary
    from forebay.evaluation.comparing import Conventions
    from forebay.evaluation.inputs import read_run, read_truth
    from forebay.evaluation.report import check_report, write_report
    from forebay.evaluation.scores import score
    from forebay.terminal import note, say, say_json, table

    if report:
        check_report(report)
    known = read_truth(truth, encoding, sheet)
    runs = [read_run(path) for path in outputs]
    for run in runs:
        if known.by_file.keys().isdisjoint(run.records):
            raise InputError(
                f"{truth} and {run.name} have no file in common: "
                f"one has {min(known.by_file)!r}, the other {min(run.records)!r}. "
                "Name each by its path from the folder that was extracted."
            )
    scores = [score(run, known, Conventions(day_first, decimal_comma)) for run in runs]
    figures = [each.figures() for each in scores]
    # The report comes first, since whoever reads the figures may close the pipe. They are shown even if it fails.
    try:
        if report:
            write_report(report, scores, folder)
    finally:
        if as_json:
            say_json({"runs": figures})
        else:
            tables = summary.of_runs(figures), summary.of_fields(figures)
            say(
                "\n\n".join(table([title.upper() for title in each.header], each.rows, right_from=1) for each in tables)
            )
    for notice in summary.notices(figures):
        note(notice)
    if report:
        note(f"The report is in {report}.")
