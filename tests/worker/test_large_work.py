"""Stock counts sequences, and all that grows is bounded in bytes."""

import json
import signal

import pytest

from forebay import errors
from forebay.documents.decoders import Decoders
from forebay.queue.admin.status import read_status
from forebay.queue.producer import result_key
from forebay.system.limits import cpu_limit, memory_limit
from forebay.tasks import chat, complete, embed
from tests.support.processes import eventually

MIB = 2**20


@pytest.mark.slow
@pytest.mark.parametrize(("prompts", "n"), [(64, 1), (1, 8)])
def test_a_backlog_of_requests_with_many_sequences_waits_outside_the_server(cell, prompts, n):
    cell.simulator.set(slots=64, token_seconds=0.02)
    cell.start_worker(concurrency=256, admission__max_requests=64)
    jobs = complete.delay_many([["a"] * prompts] * (640 // (prompts * n)), n=n)
    cell.simulator.wait_until(lambda: cell.simulator.in_flight)

    assert chat.apply_async(["urgent"], lane="critical").get(timeout=10)
    assert not jobs[-1].ready()
    assert all(job.get(timeout=30) for job in jobs)
    assert cell.simulator.peak_in_flight <= 64 // (prompts * n) + 1


@pytest.mark.slow
def test_the_limit_that_is_found_is_in_sequences(cell):
    cell.simulator.set(slots=64, token_seconds=0.02)
    cell.start_worker(concurrency=256)

    assert all(job.get(timeout=60) for job in complete.delay_many(["a"] * 250, n=8))
    assert 48 <= cell.report("status")["servers"][0]["limit"] <= 100
    assert 6 <= cell.simulator.peak_in_flight <= 20


@pytest.mark.slow
def test_a_backlog_does_not_pile_up_in_the_sockets_of_a_server_that_is_slow_to_write_its_replies(cell):
    cell.simulator.set(slots=100_000, dimensions=8192)
    cell.start_worker(concurrency=256)

    jobs = embed.delay_many([["a"] * 32] * 200)

    eventually(lambda: cell.redis.client.exists(*(result_key(job.id) for job in jobs)) == 200, 150, every=0.2)
    # By its gauges alone the limit would be near 60 of these requests by now.
    assert 32 < cell.report("status")["servers"][0]["limit"] < 30 * 32


@pytest.mark.slow
def test_an_urgent_job_goes_ahead_of_the_large_replies_that_a_worker_has_yet_to_read(cell):
    cell.simulator.set(dimensions=2048, fault="hang")
    # The server closes idle connections while the worker is stopped, and a request on one would wait for its retry.
    unkept = {"http__keepalive_seconds": 1e-9}
    worker = cell.start_worker(concurrency=256, admission__find_limit=False, lease_seconds=120, **unkept)
    cell.command("pause")
    jobs = embed.delay_many([["a"] * 32] * 150)
    cell.command("resume")
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 150)
    # On busy cores the worker would read the replies as fast as the simulator makes them, and none would be left.
    worker.signal(signal.SIGSTOP)
    cell.simulator.set(fault="none")
    eventually(lambda: sum(request.status == 200 for request in cell.simulator.requests) >= 150, timeout=90)
    urgent = chat.apply_async(["urgent"], lane="critical")
    worker.signal(signal.SIGCONT)

    def ended_at(job):
        # By the worker's own clock. It stores many replies in the time that this process takes to send or count.
        return json.loads(b"{" + cell.redis.client.getrange(result_key(job.id), -200, -1).partition(b"[],")[2])[
            "date_done"
        ]

    eventually(lambda: cell.redis.client.exists(*(result_key(job.id) for job in (urgent, *jobs))) == 151, 60, every=0.2)
    assert urgent.get(timeout=30)
    assert sum(ended_at(job) < ended_at(urgent) for job in jobs) < 75


@pytest.mark.slow
def test_a_worker_holds_only_so_many_bytes_of_jobs_and_has_room_for_a_critical_one(cell):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4 * MIB}}
    request = [{"role": "user", "content": [image]}]
    cell.simulator.set(fault="hang")
    jobs = chat.delay_many([request] * 40)
    cell.start_worker(concurrency=256, admission__find_limit=False)
    cell.simulator.wait_until(lambda: cell.simulator.in_flight >= 16)
    jobs.append(chat.apply_async(["urgent"], lane="critical"))
    cell.simulator.wait_until(lambda: cell.sent("urgent"))

    assert cell.report("status")["queues"][0]["running"] == 17
    cell.simulator.set(fault="none")
    assert all(job.get(timeout=60) for job in jobs)


@pytest.mark.slow
def test_a_reply_that_could_take_the_workers_memory_fails_its_job_alone(cell):
    cell.simulator.set(dimensions=65536)
    worker = cell.start_worker(memory_bytes=128 * MIB)

    with pytest.raises(errors.InvalidParameters, match="The reply is over 10 MiB"):
        embed.delay(["a"] * 24).get(timeout=30)
    assert chat.delay("next").get(timeout=10)
    assert len(cell.sent("a")) == 1
    assert worker.popen.poll() is None


@pytest.mark.slow
def test_lower_lanes_wait_near_the_limit_of_redis_and_critical_work_goes_on(cell):
    client = cell.redis.client
    client.config_set("maxmemory", 32 * MIB)
    cell.simulator.set(dimensions=4096)
    jobs = embed.delay_many([["a", "b"]] * 600)
    cell.start_worker(concurrency=256).wait_for("near its maxmemory", timeout=60)
    eventually(lambda: not read_status(client).queues[0].running, timeout=60, every=0.1)
    assert cell.report("status")["memory"]["is_holding_jobs"]

    assert client.info("memory")["used_memory"] < 32 * MIB
    for command in (["status"], ["doctor"], ["why", jobs[-1].id]):
        assert "near its maxmemory" in cell.command(*command)[1]
    with pytest.raises(errors.QueueFull, match="maxmemory"):
        chat.delay("not urgent")
    assert chat.apply_async(["urgent"], lane="critical", tenant="other").get(timeout=10)

    for job in jobs:
        assert len(job.get(timeout=30)["data"]) == 2
        job.forget()


def test_critical_work_has_a_reserve_past_the_limit_of_redis_and_that_has_an_end(cell):
    client = cell.redis.client
    # Sent whole, it would leave a buffer of its size behind, which Redis frees in the middle of the test.
    client.setrange("ballast", 20 * MIB, "x")
    client.config_set("maxmemory", 16 * MIB)
    jobs = []

    with pytest.raises(errors.QueueFull):
        jobs.extend(chat.apply_async(["x" * 100_000], lane="critical") for _ in range(100))
    assert 3 < len(jobs) < 20
    client.delete("ballast")
    cell.start_worker()
    assert all(job.get(timeout=10) for job in jobs)


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/pod/own\n", "pod/memory.max": "1073741824\n", "pod/own/memory.max": "max\n"}
        | {"pod/own/cpu.max": "50000 100000\n"},
        {"proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n"}
        | {"memory/memory.limit_in_bytes": "1073741824\n", "memory/docker/memory.limit_in_bytes": f"{2**63 - 4096}\n"}
        | {"cpu,cpuacct/cpu.cfs_quota_us": "100000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
    ],
)
def test_a_containers_limits_are_read_from_either_version_of_control_groups(tmp_path, files):
    assert memory_limit(tmp_path) is None
    for name, text in files.items():
        path = tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    assert (memory_limit(tmp_path), cpu_limit(tmp_path)) == (2**30, 1)


def test_decoders_are_as_many_as_the_memory_has_room_for():
    with Decoders(memory_bytes=2**30) as decoders:
        assert decoders.count == 1


def test_a_request_with_many_sequences_does_not_idle_a_server_while_one_long_answer_runs(cell):
    cell.simulator.set(slots=64, token_seconds=0.01)
    cell.start_worker(admission__max_requests=64)
    long = chat.delay("long", min_tokens=30_000, tenant="a")
    cell.simulator.wait_until(lambda: cell.sent("long"))

    assert complete.delay(["a"] * 100, tenant="b").get(timeout=20)
    assert chat.delay("short", tenant="c").get(timeout=20)
    long.revoke()


@pytest.mark.slow
def test_a_backlog_that_alone_fills_redis_runs_as_its_results_are_forgotten(cell):
    client = cell.redis.client
    cell.simulator.set(dimensions=512)
    jobs = embed.delay_many(["a" * 2000] * 1500)
    images = chat.delay_many([[{"role": "user", "content": "x" * 20_000}]] * 5, countdown=3)
    client.config_set("maxmemory", client.info("memory")["used_memory"])
    cell.start_worker()

    # Jobs that leave less than they took are not held back with the others.
    assert all(job.get(timeout=30) for job in images)
    assert not jobs[-1].ready()
    for job in jobs:
        job.get(timeout=30)
        job.forget()
