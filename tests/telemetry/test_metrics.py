import json
import socket

import psutil
import pytest
from celery import Celery

from forebay.batch.feeder import WINDOW_ROWS
from forebay.errors import QueueFull
from forebay.queue.admin import demand
from forebay.tasks import chat, embed
from forebay.telemetry.metrics import MOST_MODELS
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, Process, eventually
from tests.support.telemetry import Scrape, get, status_of


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def url(port):
    return f"http://127.0.0.1:{port}"


def test_requests_tokens_retries_and_jobs_are_counted(cell, port, url):
    cell.simulator.set(poison="poison")
    cell.start_worker(metrics_port=port, retry__waits="0")
    jobs = [
        chat.delay("abcd", max_tokens=5),
        embed.delay(["a", "b"]),
        chat.delay("poison"),
        chat.delay("x", temperature=-1),
    ]
    jobs += [cell.task("no such task").delay(), cell.task("flaky", "f").delay(), chat.apply_async(["x"], expires=-1)]
    for job in jobs:
        job.get(timeout=10, propagate=False)

    scrape = eventually(lambda: (scrape := Scrape(url))("forebay_jobs_total") == 8 and scrape)

    server = {"server": cell.simulator.url, "model": "simulator"}
    assert [scrape("vllm_requests_total", status=status, **server) for status in ("200", "400", "500")] == [2, 1, 2]
    assert [scrape("vllm_tokens_total", direction=way, **server) for way in ("input", "output")] == [4, 5]
    assert scrape("vllm_request_duration_seconds_count") == 5
    assert (scrape("vllm_batch_size_sum"), scrape("vllm_stream_chunks_total")) == (6, 0)
    assert scrape("forebay_retries_total", attempt="spent") == 2
    outcomes = ("success", "failure", "revoked", "retried")
    assert [scrape("forebay_jobs_total", outcome=outcome) for outcome in outcomes] == [3, 3, 0, 2]
    assert scrape("forebay_evictions_total", reason="expired", victim_lane="default") == 1
    assert "no such task" not in scrape.text


@pytest.mark.slow
def test_the_breaker_the_queue_and_the_servers_load_are_shown(cell, port, url):
    simulator = cell.simulator
    worker = cell.start_worker(concurrency=6, metrics_port=port, breaker__reset_seconds=1)
    assert Scrape(url)("circuit_breaker_state", server=simulator.url) == 0
    simulator.set(fault="error")
    jobs = [chat.delay(f"job {n}") for n in range(30)]
    worker.wait_for("OPENED")

    scrape = eventually(lambda: (scrape := Scrape(url))("circuit_breaker_state") == 2 and scrape)
    assert scrape("forebay_servers_ready") == 0
    simulator.set(fault="hang")
    scrape = eventually(lambda: (scrape := Scrape(url))("circuit_breaker_state") == 1 and scrape)
    assert (scrape("forebay_queue_depth", queue="forebay"), scrape("forebay_demand")) == (30, 30)
    assert scrape("forebay_queue_oldest_age_seconds") >= 1

    simulator.set(fault="none", slots=2, first_token_seconds=0)
    worker.wait_for("CLOSED")
    assert all(job.get(timeout=20) for job in jobs)
    simulator.set(fault="hang")
    jobs = [chat.delay("held") for _ in range(6)]
    scrape = eventually(lambda: (scrape := Scrape(url))("vllm_queue_depth") == 6 and scrape)
    assert (scrape("vllm_connection_pool_size"), scrape("vllm_server_kv_cache_utilization")) == (6, 0)
    assert (scrape("forebay_queue_depth"), scrape("forebay_queue_oldest_age_seconds"), scrape("forebay_demand")) == (
        0,
        0,
        6,
    )
    simulator.set(fault="none")


def test_model_labels_are_bounded(cell, port, url):
    adapters = [f"adapter-{n}" for n in range(MOST_MODELS + 20)]
    cell.simulator.set(adapters=adapters)
    cell.start_worker(metrics_port=port)

    assert all(job.get(timeout=20) for job in [chat.delay("x", model=adapter) for adapter in adapters])

    scrape = Scrape(url)
    assert len({sample.labels["model"] for sample in scrape.samples if "model" in sample.labels}) == MOST_MODELS + 1
    assert scrape("vllm_requests_total", model="other") == 20


@pytest.mark.slow
def test_a_worker_that_waits_for_its_server_is_alive_not_ready_and_reports_all_demand(cell, port, url, tmp_path):
    cell.simulator.set(fault="closed")
    worker = cell.launch(metrics_port=port, startup_wait_seconds="inf", concurrency=256)
    worker.wait_for("Waiting for it")
    assert (status_of(f"{url}/healthz"), status_of(f"{url}/readyz")) == (200, 503)
    assert [item.laddr.ip for item in psutil.Process(worker.pid).net_connections() if item.status == "LISTEN"] == [
        "127.0.0.1"
    ]

    chat.delay("waiting")
    chat.apply_async(["next week"], countdown=600_000)
    with Celery(broker=cell.redis.url, set_as_current=False) as plain:
        for priority in (0, 9):
            plain.send_task("forebay.chat", ["in the inbox"], queue="forebay", priority=priority)
    rows = WINDOW_ROWS + 904
    (tmp_path / "in").write_text((json.dumps({"prompt": "x"}) + "\n") * rows)
    with Process([*FOREBAY, "run", "in", "-o", "out", "--redis-url", cell.redis.url], cwd=tmp_path):
        eventually(lambda: demand.count_jobs("forebay").run(cell.redis.client).backlog == WINDOW_ROWS + 2)
        assert Scrape(url)("forebay_queue_depth") == rows + 3
        assert get(f"{url}/demand").json() == {"demand": rows + 3, "depth": rows + 3}
        assert (Scrape(url)("forebay_batches", state="running"), Scrape(url)("forebay_batches_stalled")) == (1, 1)
        assert Scrape(url)("forebay_batches_late") == 0
        assert cell.command("batch", "set", "out", "--deadline", "1s")[0] == 0
        eventually(lambda: Scrape(url)("forebay_batches_late") == 1)

    assert cell.command("batch", "cancel", "out")[0] == 0
    assert cell.app.control.purge() == 4
    assert get(f"{url}/demand").json() == {"demand": 0, "depth": 0}
    cell.simulator.set(fault="none")
    eventually(lambda: status_of(f"{url}/readyz") == 200)


def test_without_redis_demand_is_an_error_and_not_zero(redis_server, forebay_simulator, port, url):
    flags = ["--redis-url", redis_server.url, "--server", forebay_simulator.url]
    with Process([*FOREBAY, "worker", *flags], env={"FOREBAY_METRICS_PORT": str(port)}):
        eventually(lambda: status_of(f"{url}/readyz") == 200)

        redis_server.kill()

        assert (status_of(f"{url}/demand"), status_of(f"{url}/healthz"), Scrape(url)("forebay_redis_up")) == (
            503,
            200,
            0,
        )


@pytest.mark.slow
def test_a_blocked_loop_fails_the_liveness_probe(cell, port, url):
    cell.start_worker(metrics_port=port)
    job = cell.task("blocks_the_loop", "b").delay()
    cell.wait_for_start("b")

    assert status_of(f"{url}/healthz") == 503
    cell.let_go("b")
    job.get(timeout=10)
    assert status_of(f"{url}/healthz") == 200


def test_a_port_in_use_stops_the_start(cell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = cell.launch(metrics_port=taken.getsockname()[1])

        assert worker.wait() == 2
    assert "for metrics_port: Address already in use" in worker.output


def test_scheduling_is_shown_by_lane_model_and_target(cell, port, url):
    settings = {"admission__max_requests": 3, "capacity__jobs": 5, "models__live__target": "simulator"}
    cell.start_worker(metrics_port=port, **settings)
    alias = {"model": "live", "target_model": "simulator"}
    assert Scrape(url)("forebay_refusals_total", lane="batch", reason="jobs", **alias) == 0
    chat.delay("abcd", model="live", tenant="web", max_tokens=5).get(timeout=10)
    cell.simulator.set(fault="hang")
    jobs = [chat.delay("x", model="live", lane="batch") for _ in range(4)]
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 2)
    chat.delay("evicted", model="live", lane="sheddable")
    jobs.append(chat.delay("evicts", lane="default"))
    with pytest.raises(QueueFull):
        chat.delay("refused", model="live", lane="batch")

    scrape = Scrape(url)

    assert [scrape(f"forebay_{name}", lane="batch", **alias) for name in ("lane_depth", "stock", "stock_limit")] == [
        2
    ] * 3
    assert scrape("forebay_lane_depth", lane="default", model="simulator", target_model="simulator") == 1
    assert (scrape("forebay_stock_limit", lane="critical", **alias), scrape("forebay_server_stock_limit")) == (3, 3)
    assert (
        scrape("forebay_refusals_total", lane="batch", reason="jobs", **alias) == scrape("forebay_refusals_total") == 1
    )
    assert scrape("forebay_evictions_total", lane="default", victim_lane="sheddable", reason="jobs", **alias) == 1
    assert [scrape("forebay_tenant_tokens_total", tenant="web", direction=way) for way in ("input", "output")] == [2, 5]
    cell.simulator.set(fault="none")
    assert all(job.get(timeout=10) for job in jobs)
    scrape = Scrape(url)
    assert (scrape("forebay_queue_wait_seconds_count"), scrape("forebay_bypasses_total", **alias)) == (6, 3)
