"""Tasks under a user's tests: called directly, with `apply`, in eager mode, and with the fixture for a real worker."""

import asyncio
import sys
import threading

import pytest
from celery import chain

from forebay import create_app, current_client, emit, errors
from forebay.tasks import chat, embed
from tests.support.cell import text_of
from tests.support.ports import free_port
from tests.support.processes import run


@pytest.fixture
def app():
    """It is made before the mock is, as by an import, and names servers that no test may reach."""
    nowhere = f"127.0.0.1:{free_port()}"
    with create_app("mine", servers=f"http://{nowhere}", redis_url=f"redis://{nowhere}") as app:

        @app.task(name="awaited", bind=True, shared=False)
        async def awaited(self, text):
            emit({"id": self.request.id})
            parts = [chunk async for chunk in current_client().stream(text)]
            for chunk in parts:
                emit(chunk)
            return "".join(chunk.text for chunk in parts)

        @app.task(name="plain", shared=False)
        def plain(text):
            return current_client().chat(text).text

        @app.task(name="calling", shared=False)
        def calling(text):
            return text_of(chat(text))

        @app.task(name="parent", shared=False)
        async def parent(text):
            emit("mine")
            return await (await awaited.submit(text, lane="batch")).wait()

        @app.task(name="plain_parent", shared=False)
        def plain_parent(text):
            return text_of(chat.delay(text, lane="critical", key=7).get())

        yield app


def test_a_direct_call_apply_and_eager_mode_all_reach_the_mock(app, forebay_mock):
    forebay_mock.reply("Oslo")
    awaited, plain = app.tasks["awaited"], app.tasks["plain"]
    threads = set(threading.enumerate())

    answers = [plain("q"), plain.run("q"), asyncio.run(awaited("q")), text_of(chat("q", lane="critical"))]
    answers += [plain.apply(["q"]).get(), awaited.apply(["q"]).get(), text_of(chat.apply(["q"]).get())]
    app.conf.task_always_eager = True
    answers += [app.tasks[name].delay("q").get() for name in ("plain", "awaited", "parent", "plain_parent")]
    answers += [chain(plain.s("q"), awaited.s()).delay().get(), *(job.get() for job in plain.delay_many(["q", "r"]))]

    assert answers == ["Oslo"] * 14
    assert len(embed(["one", "two"])["data"]) == 2
    assert [each for each in set(threading.enumerate()) - threads if each.name.startswith("forebay")] == []


async def test_they_work_on_an_event_loop_too(app, forebay_mock):
    forebay_mock.reply("Oslo")
    awaited, plain = app.tasks["awaited"], app.tasks["plain"]

    answers = [await awaited("q"), plain("q"), text_of(await chat("q")), awaited.apply(["q"]).get()]
    app.conf.task_always_eager = True
    answers += [await plain.delay("q").wait(), await (await app.tasks["parent"].submit("q")).wait()]
    job = awaited.delay("q")
    chunks = [chunk async for chunk in job.stream()]

    assert [*answers, app.tasks["calling"]("q")] == ["Oslo"] * 7
    assert (chunks[0].data, "".join(chunk.text for chunk in chunks)) == ({"id": job.id}, "Oslo")


def test_an_eager_job_has_a_jobs_methods_and_errors(app, forebay_mock):
    app.conf.task_always_eager = True
    forebay_mock.reply("Oslo")
    forebay_mock.fail(errors.PromptTooLong, when="long")
    forebay_mock.reply("", when="mute")
    job = chat.delay("q", stream=True)

    assert [chunk.text for chunk in job.stream()] == ["Oslo"]
    assert [chunk.text for chunk in app.tasks["parent"].delay("q").stream()] == ["mine"]
    assert (job.locate(), job.why().outcome, job.latest()) == ("ended", "SUCCESS", job)
    with pytest.raises(errors.PromptTooLong):
        list(app.tasks["awaited"].delay("long").stream())
    with pytest.raises(errors.EmptyOutput):
        chat.delay("mute").get()


def test_with_no_mock_a_task_uses_the_servers_of_its_app_or_says_that_there_are_none(forebay_simulator):
    with create_app(servers=forebay_simulator.url):
        assert text_of(chat("Hi")) == "Hi"
    with create_app(), pytest.raises(errors.ConfigurationError, match="forebay_mock"):
        chat("Hi")
    with pytest.raises(errors.ConfigurationError, match="inside a task"):
        current_client()


def test_a_builtin_task_can_be_called_inside_a_job_as_it_can_in_a_test(cell):
    cell.start_worker()

    assert text_of(cell.task("calls_a_builtin", "Hi").delay().get(timeout=30)) == "Hi"


PROGRAM = """
import asyncio, os
from forebay import create_app, current_client, emit

app = create_app("myapp", redis_url="redis://127.0.0.1:1/0", servers="http://127.0.0.1:1")

@app.task(queue="own")
async def ask(text):
    emit(os.getpid())
    return (await current_client().chat(text)).text
"""
ITS_TESTS = """
import os
import time
import pytest
from forebay import create_app
from forebay.errors import RedisUnreachable
from forebay.tasks import chat
from myapp import app, ask

@app.task
def beside_the_test():
    print("said by a task")
    return os.getpid()

def test_a_real_worker_runs_the_tasks(forebay_worker, forebay_mock):
    forebay_mock.reply("Oslo")
    job = ask.delay("Capital?")
    assert job.get(timeout=30) == "Oslo"
    # As on a busy machine, the thread that reads the worker's output is late.
    forebay_worker._thread.call(time.sleep, 1)
    assert [chunk.data for chunk in job.stream()] == [beside_the_test.delay().get(timeout=30)] != [os.getpid()]
    assert "said by a task" in forebay_worker.output

def test_the_next_test_has_a_queue_of_its_own_and_may_kill_its_worker(forebay_worker):
    forebay_worker.kill()
    job = chat.delay("Hi", key=1)
    assert job.why().position == 1
    forebay_worker.restart()
    assert job.get(timeout=30)["choices"]
    late = create_app("late", redis_url="redis://127.0.0.1:1")
    assert late.settings.redis_url == forebay_worker.redis_url
    app.set_current()

def test_afterwards_the_app_is_as_it_was():
    with pytest.raises(RedisUnreachable, match="127.0.0.1:1"):
        ask.delay("Capital?")
"""


@pytest.mark.slow
def test_the_fixture_gives_an_app_that_exists_already_a_real_queue_and_worker(tmp_path):
    (tmp_path / "myapp.py").write_text(PROGRAM)
    (tmp_path / "test_it.py").write_text(ITS_TESTS)

    status, output = run([sys.executable, "-m", "pytest", "-q", "-W", "error", "-p", "no:schemathesis"], cwd=tmp_path)

    assert (status, "3 passed" in output) == (0, True), output
