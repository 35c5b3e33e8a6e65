"""`request_timeout_seconds` is the longest time with no sign of progress."""

import pytest
from celery.exceptions import TimeLimitExceeded

from forebay import BlockingClient, errors
from forebay.simulator.mock import Mock
from forebay.tasks import chat
from tests.support.gateway import Gateway, ask

THREE_TIMEOUTS = {"token_seconds": 0.02, "output_tokens": 300}
TIMEOUT = {"request_timeout_seconds": 2}


@pytest.mark.slow
@pytest.mark.parametrize("has_metrics", [True, False])
def test_an_answer_that_outlasts_the_timeout_is_generated_once(cell, has_metrics):
    cell.simulator.set(metrics=has_metrics, **THREE_TIMEOUTS)
    cell.start_worker(**TIMEOUT)
    jobs = [chat.delay("whole"), chat.delay("streamed", stream=True), cell.task("ask", "in a task").delay()]

    assert all(job.get(timeout=30) for job in jobs)
    assert [len(cell.sent(prompt)) for prompt in ("whole", "streamed", "in a task")] == [1, 1, 1]


@pytest.mark.slow
def test_requests_that_queue_in_a_working_server_are_sent_once(cell):
    cell.simulator.set(slots=1, first_token_seconds=0.25)
    cell.start_worker(retry__waits=",", admission__find_limit=False, **TIMEOUT)

    assert all(job.get(timeout=30) for job in chat.delay_many([f"job {n}" for n in range(20)]))
    assert [len(cell.sent(f"job {n}")) for n in range(20)] == [1] * 20


@pytest.mark.slow
def test_a_live_stream_is_not_cut_while_it_produces(cell, tmp_path):
    cell.simulator.set(**THREE_TIMEOUTS)
    caller = Gateway(cell, tmp_path, **TIMEOUT).caller()

    chunks = list(caller.sdk.chat.completions.create(model="simulator", stream=True, **ask("long")))

    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_request_that_shows_no_progress_on_a_live_server_spends_its_attempts_and_names_the_setting(cell):
    with Mock(any_model=False) as server:
        server.reply("late", when="stuck", seconds=600)
        cell.start_worker(servers=server.url, retry__waits="0", request_timeout_seconds=1)

        with pytest.raises(errors.GenerationTimeout, match="request_timeout_seconds, 1 s"):
            chat.delay("stuck").get(timeout=30)
        assert len(server.requests) == 2


def test_a_request_that_a_server_without_counters_never_answers_is_given_up_in_the_end():
    with Mock(metrics=False) as server:
        server.reply("late", seconds=600)
        with (
            BlockingClient(server.url, model="m", retry={"waits": []}, request_timeout_seconds=0.3) as client,
            pytest.raises(errors.GenerationTimeout),
        ):
            client.chat("lost")


def test_the_time_limit_caps_an_answer_that_goes_on(cell):
    cell.simulator.set(token_seconds=0.02, output_tokens=30_000)
    cell.start_worker(**TIMEOUT)

    with pytest.raises(TimeLimitExceeded):
        chat.apply_async(["endless"], time_limit=3).get(timeout=30)
    cell.simulator.wait_until(lambda: not cell.simulator.in_flight)
    assert len(cell.sent("endless")) == 1
