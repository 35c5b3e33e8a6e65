"""Servers and workers come one by one, and with different settings."""

import signal

import pytest

from forebay import errors
from forebay.tasks import chat
from tests.support.processes import eventually


def test_jobs_wait_for_the_model_of_a_server_that_is_still_loading(cell, simulators):
    (loading,) = simulators(1, model="late", fault="closed")
    cell.start_worker(servers=f"{cell.simulator.url},{loading.url}")
    jobs = chat.delay_many(["a"] * 30, model="late")

    eventually(lambda: cell.report("status")["missing_models"] == {"late": 30})
    for command in ("status", "doctor"):
        assert "No server is ready for the model 'late', which has 30 jobs waiting" in cell.command(command)[1]
    unknown = chat.delay("a", model="mistyped")
    loading.set(fault="none")

    assert all(job.get(timeout=20)["model"] == "late" for job in jobs)
    with pytest.raises(errors.InvalidModel):
        unknown.get(timeout=20)


@pytest.mark.slow
def test_jobs_for_an_alias_are_left_to_the_worker_that_knows_it(cell):
    old = cell.start_worker()
    new = cell.start_worker(models__fast__target="simulator", probe_on_demand=True)

    assert all(job.get(timeout=30) for job in chat.delay_many(["a"] * 300, model="fast"))
    for command in ("status", "doctor"):
        (line,) = (line for line in cell.command(command)[1].splitlines() if "differ in models.fast" in line)
        assert f"its default on forebay-{old.pid}@" in line
        assert f'"simulator"}} on forebay-{new.pid}@' in line


@pytest.mark.slow
def test_a_limit_stands_while_any_worker_sets_it(cell):
    cell.command("pause")
    strict = cell.start_worker(capacity__jobs=2)
    lax = cell.start_worker()
    eventually(lambda: len(cell.report("status")["workers"]) == 2)
    chat.delay_many(["a", "b"])

    with pytest.raises(errors.QueueFull):
        chat.delay("while both run")
    lax.signal(signal.SIGTERM)
    lax.wait()
    with pytest.raises(errors.QueueFull):
        chat.delay("after the other has left")

    cell.start_worker()
    eventually(lambda: len(cell.report("status")["workers"]) == 2)
    strict.signal(signal.SIGTERM)
    strict.wait()
    job = chat.delay("once no worker sets it")
    cell.command("resume")
    assert job.get(timeout=10)
