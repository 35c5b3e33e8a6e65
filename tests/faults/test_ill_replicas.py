"""A server is judged beside its peers, and by its progress."""

import asyncio
import time

import pytest
from celery import group

from forebay import BlockingClient, Client, errors
from forebay.protocol.routes import CHAT
from forebay.servers.call import InferenceCall
from forebay.servers.health import progress
from forebay.simulator.mock import Mock
from forebay.tasks import chat, complete
from tests.support.cell import text_of
from tests.support.processes import eventually
from tests.support.raw_server import FINE, raw_server, reply

TAKEN_OUT = "is taken out"
OPENED = "Circuit breaker OPENED"


def urls(*servers):
    return ",".join(server.url for server in servers)


def real(server):
    return [request for request in server.requests if request.prompt != "ping"]


def answered(job_list, timeout=60):
    return [text_of(job.get(timeout=timeout)) for job in job_list]


@pytest.mark.slow
def test_one_of_four_replicas_that_refuses_everything_fails_no_job_at_the_defaults(cell, simulators):
    ill, *well = simulators(4, first_token_seconds=0.1)
    ill.set(fault="refuse")
    worker = cell.start_worker(concurrency=256, servers=urls(ill, *well))
    prompts = [f"job {n}" for n in range(3000)]

    assert answered(chat.delay_many(prompts)) == prompts
    assert sorted(request.prompt for server in well for request in real(server)) == sorted(prompts)
    assert len(real(ill)) < 300
    worker.wait_for(f"{ill.url} {TAKEN_OUT}")
    (shown,) = (server for server in cell.report("status")["servers"] if server["url"] == ill.url)
    assert shown["ready_for"] == 0
    assert "where other servers answer" in shown["problem"]
    assert f"{ill.url} gets no work" in cell.command("doctor", servers=urls(ill, *well))[1]


@pytest.mark.slow
def test_replicas_that_pass_the_canary_and_fail_real_requests_cost_no_attempt(cell, simulators):
    servers = simulators(12, first_token_seconds=0.1)
    for ill in servers[:4]:
        ill.set(fault="lie")
    # With no retries at all, one wrongly spent attempt would fail its job.
    worker = cell.start_worker(concurrency=256, servers=urls(*servers), retry__waits=",")
    prompts = [f"job {n}" for n in range(1000)]

    assert answered(chat.delay_many(prompts)) == prompts
    worker.wait_for(TAKEN_OUT, times=4)


@pytest.mark.slow
def test_a_replica_that_passes_the_canary_and_refuses_real_requests_fails_no_job_of_a_backlog(cell):
    with Mock(any_model=False) as ill:
        ill.fail(400)
        cell.simulator.set(first_token_seconds=0.1)
        jobs = chat.delay_many(prompts := [f"job {n}" for n in range(300)])
        cell.start_worker(servers=urls(ill, cell.simulator))

        assert answered(jobs) == prompts


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refuse", "lie"])
def test_a_replica_that_falls_ill_gets_one_request_after_each_rest_and_returns_once_it_answers(cell, simulators, fault):
    (ill,) = simulators(1)
    worker = cell.start_worker(servers=urls(ill, cell.simulator), retry__waits=",", breaker__reset_seconds=0.5)
    assert chat.delay("while it is well").get(timeout=10)
    ill.set(fault=fault)
    eventually(lambda: chat.delay("a").get(timeout=10) and TAKEN_OUT in worker.output)

    before = len(real(ill))
    eventually(lambda: answered(chat.delay_many(["b"] * 10)) and len(real(ill)) >= before + 2)
    first, second, *_ = real(ill)[before:]
    assert second.at - first.at >= 0.5

    ill.set(fault="none")
    eventually(lambda: chat.delay("c").get(timeout=10) and "answers /v1/chat/completions again" in worker.output)


def test_a_replica_is_taken_out_only_for_the_route_that_it_fails(cell):
    with Mock(any_model=False) as ill:
        ill.fail(500, when=lambda body: "messages" in body)
        worker = cell.start_worker(servers=urls(ill, cell.simulator))
        eventually(lambda: chat.delay("a").get(timeout=10) and TAKEN_OUT in worker.output)

        assert complete.delay("b").get(timeout=10)
        assert ill.requests[-1].prompt == "b"


def test_a_bad_request_among_good_ones_is_sent_once_to_a_well_server(cell, simulators):
    ill, *well = simulators(3, first_token_seconds=0.05)
    ill.set(fault="refuse")
    cell.start_worker(servers=urls(ill, *well))
    answered(chat.delay_many(["warm"] * 100))

    jobs = [chat.delay(f"job {n}", max_tokens=10**6 if n % 10 == 0 else 16) for n in range(200)]

    outcomes = [job.get(timeout=30, propagate=False) for job in jobs]
    assert [n for n, outcome in enumerate(outcomes) if isinstance(outcome, Exception)] == list(range(0, 200, 10))
    assert all("max_tokens" in outcome.message for outcome in outcomes[::10])
    sent = [request.prompt for server in well for request in real(server) if request.prompt != "warm"]
    assert sorted(sent) == sorted(f"job {n}" for n in range(200))


async def test_a_replica_that_refuses_a_burst_and_is_well_again_before_its_canary_fails_no_request():
    whole_burst = asyncio.Barrier(9)

    async def refuse(_):
        await whole_burst.wait()
        return reply(400, {"error": {"message": "For a moment"}})

    async with (
        raw_server(*[refuse] * 8, FINE) as ill,
        raw_server(FINE) as well,
        Client(urls(ill, well), routing={"strategy": "round_robin"}) as client,
    ):
        burst = asyncio.gather(*(client.chat(f"job {n}") for n in range(16)))
        await whole_burst.wait()
        while not burst.done():
            await client.chat("later")

        assert [answer.text for answer in await burst] == ["fine"] * 16


@pytest.mark.slow
def test_a_backlog_of_nothing_but_bad_requests_fails_and_takes_no_server_out(cell, simulators):
    servers = simulators(3)
    worker = cell.start_worker(servers=urls(*servers))

    jobs = chat.delay_many([f"job {n}" for n in range(600)], max_tokens=10**6)

    assert all(isinstance(job.get(timeout=30, propagate=False), errors.InvalidParameters) for job in jobs)
    assert sum(len(real(server)) for server in servers) < 2 * 600
    assert TAKEN_OUT not in worker.output
    assert chat.delay("good").get(timeout=10)


def test_replicas_that_all_refuse_fail_the_jobs_with_their_reason(cell, simulators):
    cell.start_worker(servers=urls(*simulators(2, fault="refuse")))

    for job in chat.delay_many(["a"] * 50):
        with pytest.raises(errors.InvalidParameters, match="no chat template"):
            job.get(timeout=30)


def test_jobs_wait_for_a_well_replica_that_is_away_rather_than_fail_at_one_that_refuses(cell, simulators):
    (ill,) = simulators(1, fault="refuse")
    worker = cell.start_worker(servers=urls(ill, cell.simulator), breaker__reset_seconds=0.3)
    answered(chat.delay_many(["warm"] * 20))
    cell.simulator.set(fault="closed")
    jobs = chat.delay_many(["a"] * 20)
    worker.wait_for(OPENED)
    before = len(real(ill))
    ill.wait_until(lambda: len(real(ill)) >= before + 2)

    cell.simulator.set(fault="none")

    assert answered(jobs) == ["a"] * 20


@pytest.mark.parametrize("fault", ["refuse", "lie"])
def test_the_client_by_itself_also_goes_round_an_ill_replica(simulators, fault):
    ill, well = simulators(2)
    ill.set(fault=fault)
    with BlockingClient([ill.url, well.url], retry={"waits": []}) as client:
        assert all(client.chat(f"call {n}").text for n in range(50))
    assert len(real(ill)) <= 5


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_a_hung_replica_gets_no_new_requests_and_its_jobs_finish_elsewhere_at_the_defaults(cell, simulators):
    hung, well = simulators(2, token_seconds=0.01)
    cell.start_worker(concurrency=256, servers=urls(hung, well))
    answered(chat.delay_many(["warm"] * 30))
    hung.set(fault="hang")
    hung_at = time.monotonic()
    jobs = chat.delay_many(prompts := [f"job {n}" for n in range(300)])
    eventually(lambda: "counters stand still" in cell.command("status")[1])

    before = len(real(hung))
    assert chat.apply_async(["urgent"], lane="critical").get(timeout=10)
    assert answered(jobs) == prompts
    assert len(real(hung)) == before
    assert real(hung)[-1].at - hung_at < 15
    assert real(well)[-1].at - hung_at < 60


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_a_server_that_is_slow_over_one_long_prompt_keeps_it_and_is_not_ill(cell, simulators):
    servers = simulators(2, slots=1, prefill_token_seconds=45 / 5000)
    worker = cell.start_worker(servers=urls(*servers))

    assert chat.delay("long " * 4000).get(timeout=90)
    assert sum(len(real(server)) for server in servers) == 1
    assert OPENED not in worker.output


def test_a_sleeping_server_is_not_ready_until_it_wakes(cell):
    cell.simulator.set(fault="asleep")
    cell.start_worker()
    job = chat.delay("a")
    eventually(lambda: "No server is ready for the default model" in cell.command("status")[1])

    assert "is asleep" in cell.command("status")[1]
    assert not cell.simulator.requests
    cell.simulator.set(fault="none")
    assert job.get(timeout=15)


def test_requests_leave_a_server_that_falls_asleep(cell, simulators):
    (sleeper,) = simulators(1)
    worker = cell.start_worker(servers=urls(sleeper, cell.simulator), retry__waits=",")
    sleeper.set(fault="asleep")

    assert len(group(chat.s("a") for _ in range(20))().get(timeout=20)) == 20
    assert sleeper.requests
    assert OPENED not in worker.output


@pytest.mark.slow
@pytest.mark.parametrize("task", ["forebay.chat", "ask"])
def test_urgent_work_has_a_lone_server_probed_early_and_other_work_waits_out_the_rest(cell, task):
    worker = cell.start_worker()
    cell.simulator.set(fault="error")
    backlog = chat.delay_many(["backlog"] * 20)
    worker.wait_for(OPENED)
    eventually(lambda: not any(key.endswith(":leases") for key in cell.leftovers()))
    assert "No server is ready" in eventually(lambda: cell.command("why", backlog[0].id)[1])
    before = len(cell.simulator.requests)
    assert "1 open" in cell.command("status")[1]
    assert len(cell.simulator.requests) == before

    urgent = cell.task(task, "urgent").apply_async(lane="critical")
    cell.simulator.wait_until(lambda: len(cell.simulator.requests) >= before + 3, timeout=15)
    first, second, third = cell.simulator.requests[before : before + 3]
    cell.simulator.set(fault="none")

    assert urgent.get(timeout=10)
    assert min(second.at - first.at, third.at - second.at) >= 1
    assert answered(backlog)


@pytest.mark.slow
@pytest.mark.parametrize("is_ill_from_the_start", [True, False])
def test_bad_requests_do_not_clear_a_replica_that_refuses_the_good_ones_too(cell, is_ill_from_the_start):
    with Mock(any_model=False) as ill:
        cell.simulator.set(first_token_seconds=0.3)
        cell.start_worker(concurrency=256, servers=urls(ill, cell.simulator))
        if not is_ill_from_the_start:
            answered(chat.delay_many(["warm"] * 40))
        ill.fail(400)

        jobs = group(chat.s(f"job {n}", max_tokens=10**6 if n % 20 == 0 else 16) for n in range(200))()

        outcomes = jobs.get(timeout=60, propagate=False)
    assert [n for n, outcome in enumerate(outcomes) if isinstance(outcome, Exception)] == list(range(0, 200, 20))


def test_a_replica_that_turns_all_away_delays_no_job_and_is_no_witness_against_a_well_one(cell, simulators):
    (busy,) = simulators(1, fault="overloaded")
    cell.start_worker(servers=urls(busy, cell.simulator))
    assert answered(chat.delay_many(["a"] * 50))

    jobs = chat.delay_many([f"bad {n}" for n in range(12)], max_tokens=10**6)

    assert all(isinstance(job.get(timeout=20, propagate=False), errors.InvalidParameters) for job in jobs)
    assert chat.delay("good").get(timeout=10)


def test_a_job_whose_stream_is_always_cut_spends_its_attempts(cell):
    with Mock(any_model=False) as first, Mock(any_model=False) as second:
        for server in (first, second):
            server.fail(errors.StreamInterrupted, after_chunks=2, when="cut")
        cell.start_worker(servers=urls(first, second), retry__waits="0,0,0")
        job = chat.delay("cut", stream=True)

        eventually(lambda: chat.delay("fine").get(timeout=10) and job.ready())

        assert isinstance(job.result, errors.StreamInterrupted)
        assert sum(request.prompt == "cut" for server in (first, second) for request in server.requests) == 4


@pytest.mark.parametrize("check", ["vouch", "constraint"])
async def test_a_check_before_a_request_does_not_hold_it_at_a_hung_server(
    monkeypatch, forebay_simulator, simulators, check
):
    for name, seconds in (("_QUIET", 0.2), ("_CANARY", 0.3), ("_STALL", 0.5), ("_HANG", 1)):
        monkeypatch.setattr(progress, f"{name}_SECONDS", seconds)
    forebay_simulator.set(model="m")
    fields = {"structured_outputs": {"regex": "a"}} if check == "constraint" else {}
    order = InferenceCall(CHAT, {"messages": [{"role": "user", "content": "a"}]} | fields, deaths=check == "vouch")

    async def never(_):
        await asyncio.Event().wait()

    async with raw_server(never) as frozen:
        hung = frozen.url if check == "constraint" else simulators(1, model="m", fault="hang")[0].url
        async with Client([{"url": hung, "weight": 9}, forebay_simulator.url]) as client:
            # The raw server has no counters, and this stands for those of one that has stopped answering.
            monkeypatch.setattr(progress._Counters, "follow", lambda *_: False)
            assert await asyncio.wait_for(client._retrier.call(order), 20)
    assert len(real(forebay_simulator)) == 1
