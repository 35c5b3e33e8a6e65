import asyncio
import json
import sys

import pytest
from celery import group

from forebay import ChatRequest, errors
from forebay.tasks import chat, complete, embed
from tests.support.cell import text_of
from tests.support.processes import CELERY, FOREBAY, run


@pytest.mark.parametrize(
    "command", [[*FOREBAY, "worker"], [*CELERY, "-A", "workers.app", "worker"]], ids=["forebay", "celery"]
)
def test_both_commands_start_the_same_worker(cell, command):
    cell.start_worker(command, concurrency=7)

    assert text_of(chat.delay("a river").get(timeout=10)) == "a river"
    assert text_of(complete.apply_async(["once upon"]).get(timeout=10)) == "once upon"
    assert len(embed.delay(["one", "two"]).get(timeout=10)["data"]) == 2
    (stats,) = cell.app.control.inspect(limit=1, timeout=10).stats().values()
    assert stats["pool"] == {"implementation": "forebay.celery_worker.pool:Pool", "max-concurrency": 7}


def test_a_request_can_take_any_form_and_unknown_fields_pass_both_ways(cell):
    cell.start_worker()
    messages = [{"role": "user", "content": "hello"}]
    jobs = [
        chat.delay("hello", top_k=3),
        chat.delay(messages, top_k=3),
        chat.delay({"messages": messages, "top_k": 3}),
        chat.delay(ChatRequest(messages=messages, top_k=3)),
        chat.delay(messages=messages, top_k=3, lane="critical"),
    ]

    assert all(job.get(timeout=10)["system_fingerprint"] == "forebay-simulator" for job in jobs)
    assert [request.body for request in cell.sent("hello")] == [
        {"messages": messages, "top_k": 3, "model": "simulator"}
    ] * 5


def test_the_system_keyword_becomes_a_message(cell):
    cell.start_worker()
    chat.delay("hello", system="Be brief.").get(timeout=10)

    assert [message["role"] for message in cell.sent("hello")[0].body["messages"]] == ["system", "user"]


def test_submit_and_wait_leave_the_callers_loop_free(cell):
    cell.start_worker()
    cell.simulator.set(fault="hang")

    async def main():
        jobs = await asyncio.gather(*(chat.submit(f"job {n}", tenant="web") for n in range(20)))
        waits = asyncio.gather(*(job.wait(timeout=20) for job in jobs))
        with pytest.raises(TimeoutError):
            await jobs[0].wait(timeout=0.05)
        # Only this loop can end the hang, so a wait that blocked it would time out.
        cell.simulator.set(fault="none")
        return await waits

    assert [text_of(reply) for reply in asyncio.run(main())] == [f"job {n}" for n in range(20)]


def test_submit_does_not_block_the_loop_while_redis_is_slow(cell):
    cell.start_worker()

    async def main():
        cell.redis.client.client_pause(20_000, all=False)
        submitting = asyncio.create_task(chat.submit("slow"))
        done, _ = await asyncio.wait([submitting], timeout=0.2)
        cell.redis.client.client_unpause()
        return done, await (await submitting).wait(timeout=10)

    done_early, reply = asyncio.run(main())
    assert not done_early
    assert text_of(reply) == "slow"


def test_a_400_is_sent_once_and_raises_with_the_servers_message(cell):
    cell.start_worker(retry__waits="0,0,0")
    job = chat.delay("hot", temperature=-1)

    with pytest.raises(errors.InvalidParameters, match="temperature must be non-negative") as caught:
        job.get(timeout=10)
    assert (caught.value.status, caught.value.body["error"]["param"]) == (400, "temperature")
    with pytest.raises(errors.InvalidParameters, match="temperature must be non-negative"):
        asyncio.run(cell.app.AsyncResult(job.id).wait(timeout=10))
    assert len(cell.simulator.requests) == 1


@pytest.mark.parametrize(
    ("submit", "error", "message"),
    [
        (lambda: chat.delay({"max_tokens": 3}), errors.InvalidParameters, "'messages'"),
        (lambda: chat.apply_async("hello"), errors.InvalidParameters, "takes one request"),
        (lambda: chat.delay(7), errors.InvalidParameters, "not int"),
        (lambda: embed.delay("x", stream=True), errors.InvalidParameters, "cannot be streamed"),
        (lambda: embed.delay({}), errors.InvalidParameters, "'input'"),
        (lambda: chat.delay("x", odd=object()), errors.InvalidJob, "not JSON"),
        (lambda: chat.apply_async(["x"], lane="urgent"), errors.InvalidJob, "The lanes are critical"),
        (lambda: chat.apply_async(["x"], tenant=""), errors.InvalidJob, "tenant"),
        (lambda: chat.apply_async(["x"], serializer="pickle"), errors.InvalidJob, "Only JSON"),
        (lambda: group(chat.s("x").set(key="k")).delay(), errors.InvalidJob, "chain or group"),
        (lambda: asyncio.run(chat("x")), errors.ConfigurationError, "no inference server is set"),
    ],
)
def test_a_job_that_could_never_run_is_refused_at_submit(cell, submit, error, message):
    with pytest.raises(error, match=message):
        submit()


def test_a_key_gives_one_job_within_a_tenant(cell):
    cell.start_worker()
    first = chat.apply_async(["ticket"], tenant="support", key="17")
    first.get(timeout=10)

    assert chat.apply_async(["ticket"], tenant="support", key="17").id == first.id
    with pytest.raises(errors.KeyConflict):
        chat.apply_async(["another"], tenant="support", key="17")
    chat.apply_async(["ticket"], tenant="sales", key="17").get(timeout=10)
    assert len(cell.simulator.requests) == 2
    first.forget()
    assert text_of(chat.apply_async(["another"], tenant="support", key="17").get(timeout=10)) == "another"


PLAIN_PRODUCER = """
import json, sys
sys.modules["forebay"] = None
from celery import Celery

app = Celery(broker=sys.argv[1], backend=sys.argv[1])
body = {"messages": [{"role": "user", "content": "from plain"}]}
jobs = [
    app.send_task("forebay.chat", [body], queue="forebay"),
    app.send_task("forebay.chat", [body], queue="forebay", priority=9, compression="gzip"),
    app.send_task("whoami", queue="forebay", headers={"tenant": "support", "lane": "critical"}),
    app.send_task("forebay.chat", [body | {"temperature": -1}], queue="forebay"),
    app.send_task("forebay.chat", [body], queue="forebay", headers={"lane": "urgent"}),
    app.send_task("forebay.chat", [body], queue="forebay", serializer="pickle"),
    app.send_task("missing", [body], queue="forebay"),
    Celery(broker=sys.argv[1], backend=sys.argv[1], task_protocol=1).send_task("add", [1, 2], queue="forebay"),
]
print(json.dumps([job.get(timeout=10, propagate=False) for job in jobs], default=repr))
"""


def test_plain_celery_can_send_tasks_and_read_their_outcomes(cell):
    worker = cell.start_worker()
    cell.redis.client.lpush("forebay", b"\xff not json", b"[]", b'{"headers": 3}')

    status, output = run([sys.executable, "-c", PLAIN_PRODUCER, cell.redis.url])

    assert status == 0, output
    plain, prioritized, identity, refused, bad_lane, pickled, unknown, old = json.loads(output)
    assert text_of(plain) == text_of(prioritized) == "from plain"
    assert (identity["tenant"], identity["lane"]) == ("support", "critical")
    assert "temperature must be non-negative" in refused
    assert "Unknown lane 'urgent'" in bad_lane
    assert "Only JSON messages" in pickled
    assert "never registered" in unknown
    assert "protocol 2" in old
    assert cell.redis.client.zcard("forebay:v1:dead") == 8
    assert "from plain" not in worker.output


def test_prompts_answers_and_keys_stay_out_of_the_log(cell):
    cell.simulator.set(api_key="sk-private", poison="poison")
    worker = cell.start_worker(flags=["--loglevel", "DEBUG"], server_api_key="sk-private", retry__waits="0")
    jobs = [chat.delay("private"), chat.delay("private poison"), cell.task("ask_blocking", "private").delay()]

    assert [type(job.get(timeout=10, propagate=False)) for job in jobs] == [dict, errors.InternalError, str]
    worker.wait_for("succeeded in", times=2)
    assert "private" not in worker.output
    assert "simulated" not in worker.output


def test_an_idle_worker_is_woken_and_does_not_poll_hard(cell):
    cell.start_worker()
    chat.delay("warm").get(timeout=10)

    with cell.redis.client.monitor() as monitor:

        def commands_until_claim():
            commands = [monitor.next_command()]
            while "server_weights" not in commands[-1]["command"]:
                commands.append(monitor.next_command())
            return [command for command in commands if command["client_type"] != "lua"]

        commands_until_claim()
        one_look, next_look = commands_until_claim(), commands_until_claim()
        assert next_look[-1]["time"] - one_look[-1]["time"] > 0.9
        assert len(next_look) < 8

        # So the worker's own next look is no sooner than this, and only a wake can bring a claim before it.
        earliest_look = next_look[-1]["time"] + 0.9
        job = chat.delay("woken")
        assert commands_until_claim()[-1]["time"] < earliest_look
    assert text_of(job.get(timeout=10)) == "woken"


def test_a_worker_imports_no_model_code(cell, tmp_path, monkeypatch):
    heavy = {"torch", "transformers", "vllm", "cuda", "nvidia", "pynvml", "triton", "tokenizers", "numpy"}
    # They are importable here, so that even an optional import would show.
    for name in heavy:
        (tmp_path / f"{name}.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cell.start_worker()
    chat.delay("first").get(timeout=10)

    loaded = set(cell.task("loaded_modules").delay().get(timeout=10))

    assert "httpx" in loaded
    assert not loaded & heavy
