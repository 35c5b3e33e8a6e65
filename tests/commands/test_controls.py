"""`forebay status`, `cancel`, `pause` and `resume`."""

import json
import signal

import pytest

from forebay.queue.admin import controls, demand
from forebay.tasks import chat
from tests.queue.support import enqueue, job
from tests.support.processes import FOREBAY, Process, eventually, run, variables


def test_status_shows_the_backlog_the_flow_the_workers_and_the_breakers(cell):
    worker = cell.start_worker(concurrency=3, breaker__reset_seconds=1)
    chat.delay("done").get(timeout=10)
    cell.simulator.set(fault="hang")
    jobs = [chat.apply_async(["x"], tenant="[red]bulk", lane="batch") for _ in range(7)]
    later = cell.task("add", 1, 1).apply_async(queue="scans", countdown=60)
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 3)

    status = cell.report("status")
    text = cell.command("status")[1]

    main, scans = status["queues"]
    assert (main["waiting"], main["running"], main["lanes"]["batch"], main["tenants"]) == (4, 3, 4, {"[red]bulk": 4})
    assert (scans["name"], scans["delayed"]) == ("scans", 1)
    assert main["oldest_wait_seconds"] > 0
    assert status["totals"] == {"accepted": 9, "succeeded": 1, "failed": 0, "revoked": 0}
    assert status["rates"]["accepted"] == pytest.approx(9 * status["rates"]["succeeded"], rel=0.1)
    assert [(each["jobs"], each["concurrency"], each["queues"]) for each in status["workers"]] == [(3, 3, ["forebay"])]
    (server,) = status["servers"]
    assert (server["in_flight"], server["models"], server["breakers"]) == (3, ["simulator"], {"closed": 1})
    assert all(part in text for part in (f"forebay-{worker.pid}@", cell.simulator.url, "[red]bulk 4", "1 closed"))

    cell.simulator.set(fault="closed")
    worker.wait_for("breaker OPENED")
    eventually(lambda: "1 open" in cell.command("status")[1])
    assert "is open in 1 of the workers" in cell.command("doctor")[1]
    cell.app.control.revoke([each.id for each in (*jobs, later)])


@pytest.mark.slow
def test_watch_outlasts_an_outage_and_ends_at_ctrl_c(cell):
    with Process([*FOREBAY, "status", "--watch", "--json"], env=variables(redis_url=cell.url)) as watch:
        watch.wait_for('"accepted": 0')
        cell.redis.kill()
        watch.wait_for("Redis unreachable")
        cell.redis.start()
        job = chat.delay("x")
        watch.wait_for('"waiting": 1')
        watch.signal(signal.SIGINT)

        assert watch.wait() == 0
    assert json.loads(watch.output.splitlines()[0])["workers"] == []
    job.revoke()


@pytest.mark.parametrize("command", ["status", "cancel id", "pause", "resume", "dead", "doctor"])
def test_without_redis_a_command_says_so_and_exits_3(cell, command):
    cell.redis.kill()
    status, output = cell.command(*command.split())
    cell.redis.start()

    assert (status, f"Redis unreachable at {cell.url}" in output) == (3, True)


def test_a_full_disk_under_the_output_is_said_plainly(cell):
    status, output = run(["sh", "-c", '"$0" status > /dev/full', *FOREBAY], env=variables(redis_url=cell.url))

    assert (status, output) == (2, "Cannot write the output: No space left on device\n")


@pytest.mark.slow
def test_cancel_takes_jobs_or_a_tenants_backlog(cell):
    cell.start_worker(concurrency=2)
    done = chat.delay("done")
    done.get(timeout=10)
    # Not a hang, for which the worker would take the server out if the commands below were slow to start.
    cell.simulator.set(token_seconds=0.1)
    running = [chat.delay("running", min_tokens=1000, stream=True, tenant="bulk") for _ in range(2)]
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 2)
    backlog = [chat.apply_async(["x"], tenant="bulk", **more) for more in ({}, {"countdown": 60}, {"queue": "scans"})]
    other = chat.apply_async(["other"], tenant="bulk2")

    assert cell.report("cancel", "--tenant", "bulk", "--queue", "scans")["cancelled"] == 1
    assert cell.command("cancel", "--tenant", "bulk") == (0, "Cancelled 2 jobs of bulk. Running jobs go on.\n")
    assert cell.command("cancel", running[0].id) == (0, f"{running[0].id} cancelled while it ran\n")
    assert cell.report("cancel", done.id, "typo") == {"cancelled": 0, "jobs": {done.id: "ended", "typo": "unknown"}}

    assert {job.state for job in (running[0], *backlog)} == {"REVOKED"}
    cell.simulator.wait_until(lambda: cell.sent("other"))
    cell.simulator.set(token_seconds=0)
    assert all(job.get(timeout=10) for job in (running[1], other))
    assert [cell.command("cancel", *bad)[0] for bad in ([], ["id", "--tenant", "t"], ["--tenant", ""])] == [2, 2, 2]


def test_a_deep_backlog_is_cancelled_in_steps(redis_server):
    client = redis_server.client
    enqueue(client, *(job(str(n), tenant="ab"[n % 2], delay_seconds=60 * (n % 4 < 2)) for n in range(10_000)))

    assert controls.purge(client, "forebay", tenant="a") == 5000
    assert controls.purge(client, "forebay") == 5000
    assert demand.count_jobs("forebay").run(client).backlog == 0


def test_a_pause_holds_for_workers_that_start_later_and_for_its_queue_alone(cell):
    assert cell.command("pause") == (0, "The queue forebay is paused.\n")
    held = chat.delay("held")
    cell.start_worker(flags=["--queues", "forebay,scans"])

    assert chat.apply_async(["free"], queue="scans").get(timeout=10)
    assert held.locate() == "waiting"
    assert demand.read_demand(["forebay"]).run(cell.redis.client).total == 0
    assert "forebay resume forebay" in cell.command("doctor")[1]
    assert "The queues in use: forebay, scans" in cell.command("resume", "forbay")[1]
    assert cell.report("resume") == {"queue": "forebay", "is_paused": False, "has_changed": True}
    assert held.get(timeout=10)
