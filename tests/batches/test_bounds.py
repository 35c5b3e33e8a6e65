"""A template or a schema cannot run away, and Ctrl-C can be pressed as often as one likes."""

import json
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from forebay.batch.feeder import FedBatch, Feeder, Pacing
from forebay.batch.items import Work
from forebay.batch.link import QueueLink
from forebay.batch.templates.template import Template, TemplateFailed
from forebay.errors import InputError
from forebay.messages.build import make_job
from forebay.queue import producer
from forebay.schemas.checking import Schema, SchemaMismatch
from tests.support.processes import FOREBAY, Process, run


@pytest.mark.parametrize(
    "template",
    [
        "{{ a * 10**10 }}",
        "{{ a | center(10**10) }}",
        "{{ a.ljust(2 * 10**9) }}",
        "{{ 9 ** ((a | length) ** 5) }}",
        "{% for x in a %}" * 4 + "{% endfor %}" * 4,
    ],
)
def test_a_template_that_runs_away_fails_its_row(template):
    with pytest.raises(TemplateFailed, match="more than 1 s or 256 MiB"):
        Template(template).render({"a": "x" * 1000})


@pytest.mark.slow
def test_a_template_whose_constants_run_away_is_refused():
    with pytest.raises(InputError, match="more than 1 s"):
        Template("{{ a }} {{ 9 ** (9 ** 9) }}")


def _doubling(levels):
    steps = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{levels}": {}}}


@pytest.mark.slow
@pytest.mark.parametrize("schema", [{"pattern": r"^(\w+\s?)*$"}, _doubling(40)])
def test_a_check_that_would_never_end_fails_its_answer(schema):
    with pytest.raises(SchemaMismatch, match="more than 2 s"):
        Schema("s", schema).checked("Northwestern Consolidated Manufacturing and Shipping Company, Inc.")


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0.0002, 0.002, 0.01])
def test_a_run_stops_cleanly_however_often_ctrl_c_is_pressed(tmp_path, forebay_simulator, gap):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": f"row {n}"}) + "\n" for n in range(30_000)))
    command = [*FOREBAY, "run", "in.jsonl", "-o", "out.jsonl", "--server", forebay_simulator.url]
    with Process(command, cwd=tmp_path) as process:
        forebay_simulator.wait_until(lambda: forebay_simulator.hits > 300)
        for _ in range(4):
            process.signal(signal.SIGINT)
            time.sleep(gap)

        assert process.wait() == 130
    assert "Traceback" not in process.output
    assert "resume" in process.output


def test_a_second_ctrl_c_does_not_break_into_the_cleaning_up():
    program = """
import asyncio, signal
from forebay.runs.interrupts import Interrupts

async def work():
    try:
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()
    finally:
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(0)
        print("cleaned up")

try:
    Interrupts().run(work())
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run([sys.executable, "-c", program]) == (0, "cleaned up\ninterrupted\n")


async def test_a_resume_records_the_large_results_that_await_it_a_few_at_a_time(redis_server):
    def errand(job_id):
        made = make_job("any", [], job_id=job_id, queue="forebay", lane="batch", tenant="default")
        stored = json.dumps({"status": "SUCCESS", "result": "x" * 2**20}).encode()
        producer.store_result(job_id, stored, 60).run(redis_server.client)
        return SimpleNamespace(rows=1, job=lambda: made, end=lambda outcome: {"id": outcome.job_id})

    work, writes = [errand(f"row-{n}") for n in range(100)], []
    journal = SimpleNamespace(noun="row", append=lambda results: writes.append(len(results)))

    class Restful(Pacing):
        rest_seconds = 600

    link = QueueLink(redis_server.url, {})
    await link.while_listening(Feeder(link, FedBatch("none", "default"), Work(iter(work)), journal, Restful()).run())

    assert sum(writes) == 100
    assert max(writes) <= 12
