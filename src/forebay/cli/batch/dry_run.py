"""`forebay run --dry-run` prints the requests to standard output, and a forecast to standard error."""

import sys
from collections.abc import Iterator
from itertools import islice

from forebay.batch.items import Ended
from forebay.batch.plan.plan import Plan, Totals
from forebay.batch.plan.spool import Room
from forebay.batch.rows.audio_folder import AudioFolder
from forebay.batch.rows.item import RowItem
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import Row, read_rows
from forebay.batch.rows.results import ways_saved
from forebay.batch.rows.summary import InputSummary
from forebay.batch.rows.template_advice import TemplateAdvisor
from forebay.cli.output import note, say_json
from forebay.humanize import counted
from forebay.messages.parse import EnqueueSettings
from forebay.protocol.routes.base import LARGEST_SIZE
from forebay.settings import Settings
from forebay.tables.reading import Table
from forebay.tables.records import Record

_SHOWN_REQUESTS = 5
_SHOWN_FAILURES = 20


def preview(
    table: Table | AudioFolder, options: RowOptions, summary: InputSummary, settings: Settings, *, is_limited: bool
) -> int:
    """Print the requests, and return how many rows would fail. A terminal gets only the first few, unless limited."""
    shows_all = is_limited or not sys.stdout.isatty()
    sizer, advisor = EnqueueSettings.of(settings).sizer, TemplateAdvisor(options.template, summary.types)
    sent = failed = longest = 0
    models: set[str | None] = set()

    def records() -> Iterator[Record]:
        for record in islice(table.records(), summary.count):
            advisor.add(record.fields)
            yield record

    def item_of(row: Row) -> RowItem:
        return RowItem(row, "", sizer, options, lambda *_: None)

    def items() -> Iterator[Ended]:
        nonlocal sent, failed, longest
        for row in read_rows(records(), options, summary.types):
            if row.problem or row.body is None:
                if (failed := failed + 1) <= _SHOWN_FAILURES:
                    note(f"Would fail: {row.problem and row.problem[1]}")
                continue
            if (sent := sent + 1) <= _SHOWN_REQUESTS or shows_all:
                is_cut = row.route.takes_audio and sys.stdout.isatty()
                body = row.body | {"file": f"{row.body['file'][:60]}..."} if is_cut else row.body
                say_json({"custom_id": row.custom_id, "method": "POST", "url": row.route.path, "body": body})
            longest = max(longest, sizer.prompt_size(row.route, row.body)[0])
            if len(models) < 2:
                models.add(row.body.get("model"))
            yield item_of(row)

    with Plan(items(), lambda *saved: item_of(Row.of_label(*saved)), sizer, Room.on_disk()) as plan:
        totals = plan.rehearse()
    shown = "" if shows_all or sent <= _SHOWN_REQUESTS else f" The first {_SHOWN_REQUESTS} are above."
    note(f"Nothing was sent. {counted(sent, 'row')} would be, and {failed:,} would fail.{shown}")
    is_bounded = totals.most_output < LARGEST_SIZE
    output = f"at most {totals.most_output:,} output tokens" if is_bounded else "--max-tokens would bound the output"
    note(f"About {totals.tokens:,} prompt tokens, {longest:,} of them in the longest prompt; {output}.")
    for line in (*_savings(totals), *_cost(totals, models, settings)):
        note(line)
    if advice := advisor.advice():
        note(
            f"Moving {advice.column} {advice.where} would let {advice.share_then:.0%} of the template's text come from "
            f"the cache, in place of {advice.share_now:.0%}. That changes the prompts, and so perhaps the answers."
        )
    return failed


def _savings(totals: Totals) -> Iterator[str]:
    if totals.shared_tokens:
        yield f"About {totals.shared_share:.0%} of the prompt tokens would come from the servers' cache."
    if saved := totals.rows - totals.jobs:
        ways = ways_saved({"twin": totals.twins, "pack": saved - totals.twins})
        yield f"It would take {counted(totals.jobs, 'request')}, with {saved:,} saved: {ways}."


def _cost(totals: Totals, models: set[str | None], settings: Settings) -> Iterator[str]:
    """Yield the cost if the rows name one model, and that has a price."""
    model = settings.target_of(next(iter(models)) or "") if len(models) == 1 else ""
    is_bounded = totals.most_output < LARGEST_SIZE
    cost = settings.cost_of(model, totals.tokens, totals.most_output if is_bounded else 0, totals.shared_tokens)
    if cost is not None:
        yield f"It would cost up to about {cost:,.4f}." if is_bounded else f"Its prompts would cost about {cost:,.4f}."
    elif totals.rows:
        yield "For its cost, name one model and set models.NAME.input_price and output_price."
