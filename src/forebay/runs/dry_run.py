"""A dry run, which gives the requests that a run would send and a forecast, and sends nothing."""

from collections.abc import Callable, Iterator
from typing import Any

from forebay.batch.items import Ended
from forebay.batch.plan.plan import Plan, Totals
from forebay.batch.plan.spool import Room
from forebay.batch.rows.item import RowItem
from forebay.batch.rows.requests import Row
from forebay.batch.rows.results import ways_saved
from forebay.batch.rows.run import rows_to_send
from forebay.batch.templates.advice import TemplateAdvisor
from forebay.humanize import counted
from forebay.messages.parse import EnqueueSettings
from forebay.protocol.routes.base import LARGEST_SIZE
from forebay.runs.rows import RowRun
from forebay.settings import Settings

_SHOWN_FAILURES = 20


def preview(run: RowRun, show: Callable[[dict[str, Any]], object], most_shown: int | None = None) -> int:
    """Give `show` each request as a line of OpenAI's batch format, and return how many rows would fail."""
    options, summary, settings, note = run.options, run.summary, run.settings, run.display.say
    sizer, advisor = EnqueueSettings.of(settings).sizer, TemplateAdvisor(options.template, summary.types)
    sent = failed = longest = 0
    models: set[str | None] = set()

    def item_of(row: Row) -> RowItem:
        return RowItem(row, "", sizer, options, lambda *_: None)

    def items() -> Iterator[Ended]:
        nonlocal sent, failed, longest
        for row in rows_to_send(advisor.watch(run.rows.records(), summary.last_line), options, summary):
            if row.problem or row.body is None:
                if (failed := failed + 1) <= _SHOWN_FAILURES:
                    note(f"Would fail: {row.problem and row.problem[1]}")
                continue
            sent += 1
            if sent <= (most_shown or sent):
                show({"custom_id": row.custom_id, "method": "POST", "url": row.route.path, "body": row.body})
            longest = max(longest, sizer.prompt_size(row.route, row.body)[0])
            if len(models) < 2:
                models.add(row.body.get("model"))
            yield item_of(row)

    with Plan(items(), lambda *saved: item_of(Row.of_label(*saved)), sizer, Room.on_disk()) as plan:
        totals = plan.rehearse()
    shown = "" if sent <= (most_shown or sent) else f" The first {most_shown} are above."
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
