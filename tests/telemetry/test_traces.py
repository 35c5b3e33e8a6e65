import json
import sys

import pytest

from forebay.tasks import chat, rerank, respond, transcribe
from tests.support.processes import FOREBAY, run, variables
from tests.support.samples import RECORDING, tokens_in
from tests.support.telemetry import CALLER

CLIENT_SPAN = "scans.inference.chat_completion"
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
CONTEXT = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01", "tracestate": "vendor=x"}


def call(cell, receiver, script):
    environment = variables(redis_url=cell.redis.url) | receiver.variables("web")
    status, output = run([sys.executable, "-c", CALLER + script], env=environment, timeout=100)
    assert status == 0, output
    return output


def test_one_trace_runs_from_the_callers_span_to_the_server(cell, receiver):
    cell.simulator.set(first_token_seconds=0.2)
    cell.start_worker(env=receiver.variables("scans"))

    call(cell, receiver, 'with tracer.start_as_current_span("page"): chat.delay("a river", max_tokens=3).get(20)')

    (span,) = receiver.wait_for(CLIENT_SPAN)
    assert [(step.service, step.name) for step in receiver.ancestry(span)] == [
        ("web", "page"),
        ("web", "apply_async/forebay.chat"),
        ("scans", "run/forebay.chat"),
        ("scans", CLIENT_SPAN),
    ]
    assert cell.sent("a river")[0].headers["traceparent"].startswith(f"00-{span.trace_id}-{span.id}-")
    expected = {"model": "simulator", "max_tokens": 3, "prompt_tokens": 2, "completion_tokens": 3}
    expected |= {"gen_ai.operation.name": "chat", "gen_ai.request.max_tokens": 3, "gen_ai.usage.output_tokens": 3}
    assert expected.items() <= span.attributes.items()
    queue, network, inference = (
        span.attributes[f"forebay.{part}_seconds"] for part in ("queue", "network", "inference")
    )
    assert min(queue, network) > 0
    assert network + inference >= 0.2


def test_the_other_routes_have_spans_with_their_tokens(cell, receiver):
    cell.start_worker(env=receiver.variables("scans"))
    jobs = {
        "response": respond.delay("a river", max_output_tokens=3),
        "rerank": rerank.delay("a", documents=["river"]),
        "transcribe": transcribe.delay(RECORDING),
    }

    for name, job in jobs.items():
        (span,) = receiver.wait_for(f"scans.inference.{name}")
        counts = tuple(span.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output"))
        assert counts == tokens_in(job.get(timeout=10))


@pytest.mark.parametrize("task", ["forebay.chat", "ask", "ask_blocking", "parent_of_chat"])
def test_a_worker_that_exports_nothing_still_passes_the_context_on(cell, task):
    cell.start_worker()

    cell.task(task, "traced").apply_async(headers=CONTEXT).get(timeout=10)
    cell.task(task, "untraced").delay().get(timeout=10)

    assert CONTEXT.items() <= cell.sent("traced")[0].headers.items()
    assert "traceparent" not in cell.sent("untraced")[0].headers
    assert "opentelemetry.instrumentation" not in cell.task("loaded_modules", 2).delay().get(timeout=10)


@pytest.mark.slow
def test_context_stays_right_across_a_thousand_interleaved_jobs(cell, receiver):
    cell.simulator.set(first_token_seconds=0.05)
    script = """
jobs = []
for n in range(1000):
    with tracer.start_as_current_span("page") as span:
        task = ("forebay.chat", "ask", "ask_blocking", "parent_of_chat")[n % 4]
        jobs.append(chat.app.send_task(task, [f"{span.get_span_context().trace_id:032x}"]).id)
print(*jobs)
"""
    job_ids = call(cell, receiver, script).split()
    worker = cell.start_worker(concurrency=200, env=receiver.variables("scans"))

    spans = receiver.wait_for(CLIENT_SPAN, 1000, timeout=90)

    requests = cell.simulator.requests
    assert all(request.headers["traceparent"].split("-")[1] == request.prompt for request in requests)
    assert {span.trace_id for span in spans} == {request.prompt for request in requests}
    assert all(receiver.ancestry(span)[0].name == "page" for span in spans[::25])
    assert all(cell.app.AsyncResult(job_id).get(timeout=10) for job_id in job_ids)
    assert "Failed to detach" not in worker.output


@pytest.mark.parametrize("task", ["forebay.chat", "ask"])
def test_every_attempt_is_in_the_callers_trace(cell, receiver, task):
    cell.simulator.set(poison="poison")
    cell.start_worker(retry__waits="0,0", env=receiver.variables("scans"))

    cell.task(task, "poison").apply_async(headers=CONTEXT).get(timeout=10, propagate=False)

    attempts = receiver.wait_for(CLIENT_SPAN, 3)
    facts = [(span.trace_id, span.state, span.is_error, span.attributes["error.type"]) for span in attempts]
    assert facts == [(TRACE_ID, "vendor=x", True, "InternalError")] * 3
    assert "traceparent" not in cell.sent("ping")[0].headers


def test_a_tasks_own_retry_stays_in_the_trace(cell, receiver):
    cell.start_worker(env=receiver.variables())

    cell.task("flaky", "r").apply_async(headers=CONTEXT).get(timeout=10)

    assert {(span.service, span.trace_id) for span in receiver.wait_for("run/flaky", 3)} == {("forebay", TRACE_ID)}


def test_a_failed_submit_leaves_the_callers_span_current(cell, receiver):
    script = """
with tracer.start_as_current_span("page") as span:
    try:
        chat.apply_async(["x"], lane="urgent")
    except Exception:
        assert trace.get_current_span() is span
    else:
        sys.exit(1)
"""
    call(cell, receiver, script)


def test_a_short_batch_exports_its_spans_before_it_ends(tmp_path, forebay_simulator, receiver):
    command = [*FOREBAY, "run", "examples/prompts.jsonl", "-o", tmp_path / "out", "--server", forebay_simulator.url]

    status, output = run(command, env=receiver.variables("scans") | {"OTEL_BSP_SCHEDULE_DELAY": "60000"})

    assert (status, output.count("\n")) == (0, 2), output
    assert len(receiver.wait_for(CLIENT_SPAN, 4, timeout=0)) == 4


def test_an_exporter_that_is_not_installed_stops_the_start(cell):
    worker = cell.launch(env={"OTEL_TRACES_EXPORTER": "zipkin_json"})

    assert worker.wait() == 2
    assert "opentelemetry-exporter-zipkin-json" in worker.output


def test_logs_are_json_with_the_job_and_its_trace(cell):
    worker = cell.start_worker()
    job = cell.task("logs").apply_async(headers=CONTEXT, tenant='a "b"')
    worker.wait_for("succeeded in")

    lines = [json.loads(line) for line in worker.output.splitlines() if job.id in line]

    assert [line["logger"] for line in lines] == ["celery.worker.strategy", "samples", "celery.app.trace"]
    assert {(line["job_id"], line["trace_id"], line["tenant"]) for line in lines} == {(job.id, TRACE_ID, 'a "b"')}
    assert lines[1]["message"] == "two\nlines"


def test_text_logs_carry_the_same_ids(cell):
    worker = cell.start_worker(log_format="text")
    job = chat.apply_async(["x"], headers=CONTEXT)

    worker.wait_for(f"INFO Task .* succeeded .* job_id={job.id} task=forebay.chat tenant=default trace_id={TRACE_ID}")
