import kombu.pools
import pytest

from forebay import create_app, errors
from forebay.simulator.threaded import Simulator
from forebay.tasks import chat, embed
from tests.support.processes import variables
from tests.support.stored import job_record


def model_of(job):
    return job.get(timeout=15)["model"]


def test_a_job_gets_the_only_base_model_that_serves_its_route(cell):
    cell.simulator.set(kind="generate", model="talker", adapters=["lora"])
    with Simulator(kind="embed", model="embedder") as other:
        cell.start_worker(servers=f"{cell.simulator.url},{other.url}")

        assert model_of(chat.delay("x")) == "talker"
        assert model_of(embed.delay("x")) == "embedder"
        assert model_of(chat.delay("x", model="lora")) == "lora"
        with pytest.raises(errors.InvalidModel, match="does not serve /v1/chat"):
            model_of(chat.delay("x", model="embedder"))


def test_two_base_models_are_ambiguous_unless_the_setting_picks_one(cell):
    with Simulator(model="second") as other:
        servers = f"{cell.simulator.url},{other.url}"
        undecided = cell.start_worker(servers=servers)
        with pytest.raises(errors.AmbiguousModel, match="second, simulator"):
            model_of(chat.delay("x"))
        undecided.popen.terminate()
        undecided.wait()

        cell.start_worker(servers=servers, model="second")

        assert model_of(chat.delay("x")) == "second"


def test_an_unknown_model_fails_but_an_adapter_loaded_a_moment_ago_is_found(cell):
    cell.start_worker()

    with pytest.raises(errors.InvalidModel, match=r"No server offers the model 'new'\. They offer: simulator"):
        model_of(chat.delay("x", model="new"))
    assert cell.simulator.requests == []
    cell.simulator.set(adapters=["new"])
    assert model_of(chat.delay("x", model="new")) == "new"


def test_a_declared_model_is_waited_for_while_the_others_go_on(cell):
    worker = cell.start_worker(models__fast__target="late")
    waiting = [chat.delay("x", model="fast"), chat.delay("x", model="late")]

    assert model_of(chat.delay("x")) == "simulator"
    assert [job.state for job in waiting] == ["PENDING"] * 2
    worker.wait_for("Jobs are waiting for the model 'late'")
    cell.simulator.set(adapters=["late"])
    assert [model_of(job) for job in waiting] == ["late"] * 2


def test_a_model_once_seen_is_waited_for_even_by_a_later_worker(cell):
    cell.simulator.set(adapters=["gone"])
    first = cell.start_worker(retry__waits=",")
    assert model_of(chat.delay("x", model="gone")) == "gone"
    cell.simulator.set(adapters=[])
    waiting = chat.delay("waits", model="gone")
    first.wait_for("ignored")
    first.popen.terminate()
    first.wait()

    cell.start_worker()

    assert model_of(chat.delay("x")) == "simulator"
    assert waiting.state == "PENDING"
    cell.simulator.set(adapters=["gone"])
    assert model_of(waiting) == "gone"


def test_a_model_can_have_a_default_lane(cell, monkeypatch):
    for name, value in variables(models__bulk__lane="batch", redis_url=cell.redis.url).items():
        monkeypatch.setenv(name, value)
    with create_app() as app:
        jobs = [chat.delay("x", model="bulk"), chat.delay("x", model="bulk", lane="critical"), chat.delay("x")]

        assert [job_record(cell.redis.client, job.id)["lane"].encode() for job in jobs] == [
            b"batch",
            b"critical",
            b"default",
        ]
        app.control.purge()
        kombu.pools.reset()
