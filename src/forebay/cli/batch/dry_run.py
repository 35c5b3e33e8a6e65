"""`forebay run --dry-run` prints the requests to standard output, and their totals to standard error."""

import sys
from collections.abc import Iterable

from forebay.admission.sizes import Sizer
from forebay.batch.rows.requests import Row
from forebay.cli.output import note, say_json
from forebay.humanize import counted
from forebay.protocol.routes.base import LARGEST_SIZE

_SHOWN_REQUESTS = 5
_SHOWN_FAILURES = 20


def preview(rows: Iterable[Row], sizer: Sizer, *, is_limited: bool) -> int:
    """Print the requests, and return how many rows would fail. A terminal gets only the first few, unless limited."""
    shows_all = is_limited or not sys.stdout.isatty()
    sent = failed = tokens = most_output = largest = 0
    is_output_bounded = True
    for row in rows:
        if row.problem or row.body is None:
            if (failed := failed + 1) <= _SHOWN_FAILURES:
                note(f"Would fail: {row.problem and row.problem[1]}")
            continue
        if (sent := sent + 1) <= _SHOWN_REQUESTS or shows_all:
            say_json({"custom_id": row.custom_id, "method": "POST", "url": row.route.path, "body": row.body})
        size = sizer.measure(row.route, row.body)
        tokens, largest, most_output = tokens + size.tokens, max(largest, size.tokens), most_output + size.most_output
        is_output_bounded &= size.most_output < LARGEST_SIZE
    shown = "" if shows_all or sent <= _SHOWN_REQUESTS else f" The first {_SHOWN_REQUESTS} are above."
    note(f"Nothing was sent. {counted(sent, 'row')} would be, and {failed:,} would fail.{shown}")
    output = f"at most {most_output:,} output tokens" if is_output_bounded else "--max-tokens would bound the output"
    note(f"About {tokens:,} prompt tokens, {largest:,} of them in the longest prompt; {output}.")
    return failed
