import asyncio
import json
import signal
import statistics
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from forebay import BlockingClient, Client, errors
from forebay.protocol.routes import ROUTES
from forebay.workload.arrivals import Arrival, body_of, synthesize
from forebay.workload.replay import CLIENT_SETTINGS, Replay
from forebay.workload.runs import percentiles, read_run
from forebay.workload.traces import read_workload
from tests.support.processes import FOREBAY, SHARED, Process, run
from tests.support.programs import lacking
from tests.support.raw_server import until

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:48.1805900,30,4\n2023-11-16 18:15:46.6805900,20,3\n"
RUN_FORMAT_1 = {
    "forebay_run": 1, "source": "a$b$", "speed": 1, "strategy": "weighted", "servers": [], "cache_hit_rate": None,
    "samples": [[0, 0, 2, 1, 5, 6, None], [1, 0, 1, None, 0, 0, "InternalError"]],
}  # fmt: skip


@pytest.mark.parametrize(
    "content",
    [
        AZURE.encode(),
        AZURE.replace(",30,4", ",3.0E+01,4.0").encode(),
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        ("sep=;\n" + AZURE.replace(",", ";") + ";;\n").encode(),
        AZURE.replace(",", "\t").lower().encode("utf-16"),
        AZURE.replace("00,", "00+00:00,").encode(),
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    assert read_workload(tmp_path / "trace") == [Arrival(0, 20, 3), Arrival(1.5, 30, 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2", "TIMESTAMP, ContextTokens"),
        (AZURE.splitlines()[0], "has no request"),
        (AZURE + "noon,1,1", "line 4: TIMESTAMP is 'noon'"),
        (AZURE + "2023-11-16,1", "line 4: GeneratedTokens is ''"),
        ('{"timestamp": 0, "input_length": -1}', "line 1: .*input_length"),
        ('{"forebay_recording": 1, "at": 0}', "line 1: bad field 'kind'"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(errors.InputError, match=message):
        read_workload(tmp_path / "trace")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([AZURE, '{"timestamp": 5, "input_length": 3, "output_length": 1}']),
    st.integers(0, 99),
    st.binary(max_size=6),
)
def test_a_damaged_trace_is_read_or_refused(tmp_path, text, place, damage):
    (tmp_path / "trace").write_bytes(text.encode()[:place] + damage + text.encode()[place + 1 :])
    try:
        arrivals = read_workload(tmp_path / "trace")
    except errors.InputError as error:
        assert "trace" in str(error)  # noqa: PT017
    else:
        assert arrivals[0].at == 0


@pytest.mark.parametrize(
    ("name", "count"), [("azure2023_code_first2000.csv", 2000), ("mooncake_conversation_first1200.jsonl", 1200)]
)
def test_the_public_traces_are_read(name, count):
    path = SHARED / "data" / "traces" / name
    if not path.exists():
        lacking("the traces in ../shared")
    assert (len(read_workload(path)), len(read_workload(path, 7))) == (count, 7)


def test_equal_blocks_get_equal_text_within_one_run_only():
    def text(blocks, salt="run", number=0):
        return body_of(Arrival(0, 1100, 1, blocks=blocks), salt, number, 1)["messages"][0]["content"]

    first, second = text((1, 2, 3)), text((1, 2, 4), number=1)
    assert (len(first.split()), first[:4096] == second[:4096], first == second) == (1100, True, False)
    assert text((1, 2, 3), salt="another")[:100] != first[:100]
    assert text(())[:100] != text((), number=1)[:100]


@pytest.mark.parametrize(("arrivals", "spread"), [("constant", 0), ("poisson", 1), ("gamma:2", 2)])
def test_synthetic_arrivals_have_their_rate_and_spread(arrivals, spread):
    gaps = [b.at - a.at for a, b in pairwise(synthesize(8000, 20, arrivals, "1", "1", seed=1))]
    assert statistics.mean(gaps) == pytest.approx(0.05, rel=0.08)
    assert statistics.stdev(gaps) / 0.05 == pytest.approx(spread, abs=0.15)


@pytest.mark.parametrize(
    ("sizes", "median"),
    [("100", 100), ("uniform:50,150", 100), ("normal:100,30", 100), ("lognormal:100,1", 100), ("exponential:100", 69)],
)
def test_synthetic_sizes_have_their_median_and_follow_the_seed(sizes, median):
    made = synthesize(4000, 1, "poisson", sizes, "7", seed=1)
    assert statistics.median(arrival.prompt_tokens for arrival in made) == pytest.approx(median, rel=0.08)
    assert (
        made == synthesize(4000, 1, "poisson", sizes, "7", seed=1) != synthesize(4000, 1, "poisson", sizes, "7", seed=2)
    )


def test_percentiles_are_by_nearest_rank():
    assert percentiles(range(200, 0, -1)) == {"p50": 100, "p90": 180, "p95": 190, "p99": 198, "max": 200}


@pytest.mark.parametrize("streams", [True, False])
async def test_a_replay_makes_up_a_request_for_every_route_and_counts_its_tokens(forebay_simulator, streams):
    async with Client(forebay_simulator.url, **CLIENT_SETTINGS) as client:
        replay = Replay(client, streams=streams)
        await replay.play([Arrival(0, 200, 4, kind) for kind in ROUTES])

    assert {each.path for each in forebay_simulator.requests} == {route.path for route in ROUTES.values()}
    assert [(sample.error, sample.prompt_tokens > 0) for sample in replay.samples] == [(None, True)] * len(ROUTES)


async def test_a_replay_sends_on_time_to_a_server_that_answers_nothing_and_counts_the_wait(forebay_simulator):
    forebay_simulator.set(fault="hang")
    async with Client(forebay_simulator.url, **CLIENT_SETTINGS) as client:
        replay = Replay(client, speed=100)
        playing = asyncio.create_task(replay.play([Arrival(second, 5, 2) for second in range(51)]))
        await until(forebay_simulator, lambda: forebay_simulator.in_flight == 51)
        forebay_simulator.set(fault="none")
        await playing

    assert sorted(sample.due for sample in replay.samples) == [second / 100 for second in range(51)]
    assert all(sample.latency >= sample.first_token >= 0.499 - sample.due for sample in replay.samples)


@pytest.mark.slow
def test_a_recording_is_replayed_saved_drawn_and_compared(forebay_simulator, tmp_path):
    with BlockingClient(forebay_simulator.url, record={"path": tmp_path / "calls"}) as client:
        client.chat("x" * 400, max_tokens=7)
        client.embed(["a", "b"])
    (tmp_path / "old.json").write_text(json.dumps(RUN_FORMAT_1))
    command = [*FOREBAY, "replay", "calls", "--server", forebay_simulator.url, "--speed", "2", "-o", "new.json"]

    status, output = run([*command, "--plot", "both.svg", "--compare", "old.json"], cwd=tmp_path)
    assert status == 0, output
    assert ["Failed", "1", "0", "-100.0%"] in [line.split() for line in output.splitlines()]
    assert "Time to first token" in (tmp_path / "both.svg").read_text()
    assert [(one.prompt_tokens, one.output_tokens) for one in read_run(tmp_path / "new.json").samples] == [
        (102, 7),
        (4, 0),
    ]

    report = json.loads(run([*FOREBAY, "compare", "old.json", "new.json", "--json"], cwd=tmp_path)[1])
    before, after = report["before"], report["after"]
    assert (before["output_tokens_per_second"], before["latency_seconds"]["p99"], before["errors"]) == (
        3,
        2,
        {"InternalError": 1},
    )
    assert report["change"]["latency_seconds"]["p99"] == after["latency_seconds"]["p99"] / 2 - 1


def test_failures_are_counted_and_ctrl_c_still_reports(forebay_simulator):
    forebay_simulator.set(max_model_len=100)
    command = [*FOREBAY, "replay", "--server", forebay_simulator.url, "--rate", "100"]
    status, output = run([*command, "-n", "3"])
    assert (status, "3 PromptTooLong: This model's maximum" in output) == (1, True)

    with Process([*command, "-n", "9999", "--prompt-tokens", "9"]) as process:
        forebay_simulator.wait_until(lambda: len(forebay_simulator.requests) > 9)
        process.signal(signal.SIGINT)
        assert process.wait() == 130
    assert "Latency p99" in process.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--rate"),
        (["--rate", "nan"], "Bad flag --rate"),
        (["--rate", "1", "--prompt-tokens", "uniform:9,1"], "Bad flag --prompt-tokens"),
        (["--rate", "1", "--plot", "a.gif"], "Bad flag --plot"),
        (["trace", "-o", "trace"], "another purpose"),
        (["--rate", "1", "--compare", "README.md"], "not a run"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_sent(forebay_simulator, flags, message):
    status, output = run([*FOREBAY, "replay", "--server", forebay_simulator.url, *flags])
    assert (status, message in output, forebay_simulator.hits) == (2, True, 0)


def test_a_replay_does_not_start_with_a_server_missing(simulators):
    there, missing = simulators(2)
    missing.set(fault="closed")
    status, output = run([*FOREBAY, "replay", "--rate", "9", "--server", there.url, "--server", missing.url])
    assert (status, f"{missing.url} is not ready" in output, there.requests) == (3, True, [])


@pytest.mark.parametrize(("cache_tokens", "hit_rate"), [(1024, 0.25), (256, 0.125)])
async def test_a_replay_reports_the_hits_in_a_cache_that_forgets_a_prompts_end_first(
    forebay_simulator, cache_tokens, hit_rate
):
    forebay_simulator.set(cache_tokens=cache_tokens)
    async with Client(forebay_simulator.url, **CLIENT_SETTINGS) as client:
        replay = Replay(client, streams=False)
        await replay.play([Arrival(0, 1024, 1, blocks=(1, 2)), Arrival(0, 1024, 1, blocks=(1, 3))])

    assert replay.cache_hit_rate == hit_rate
    assert [sample.first_token for sample in replay.samples] == [None, None]
