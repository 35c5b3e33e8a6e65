import json

import pytest

from forebay.errors import ConfigurationError
from forebay.tasks import chat
from tests.support.cell import Cell
from tests.support.ports import free_port
from tests.support.processes import RedisServer, eventually


def findings(cell, **settings):
    """The exit status, and all that is not ok by its check."""
    status, output = cell.command("doctor", "--json", **settings)
    found = [finding for finding in json.loads(output)["findings"] if finding["level"] != "ok"]
    assert all(finding["advice"] for finding in found)
    return status, {finding["check"]: "{level}: {found} {advice}".format(**finding) for finding in found}


def test_following_its_advice_leaves_nothing_to_find(cell):
    client = cell.redis.client
    client.config_set("maxmemory", 2**30, "maxmemory-policy", "allkeys-lru")

    status, found = findings(cell, servers=cell.simulator.url, model="simulater", lease_seconds=1)

    assert status == 1
    assert set(found) == {"persistence", "eviction", "model", "workers", "settings"}
    assert "CONFIG SET appendonly yes" in found["persistence"]
    assert found["eviction"].startswith("problem: maxmemory-policy is allkeys-lru")
    assert "Did you mean 'simulator'?" in found["model"]

    client.config_set("appendonly", "yes", "maxmemory-policy", "noeviction")
    cell.start_worker(admission__max_requests=8)
    status, found = findings(cell)
    assert (status, list(found)) == (0, ["persistence"])
    assert "appendfsync always" in found["persistence"]
    client.config_set("appendfsync", "always")
    assert findings(cell, servers=cell.simulator.url, model="simulator") == (0, {})
    assert cell.command("doctor")[1].endswith("0 problems, 0 warnings.\n")


def test_it_finds_a_queue_that_nobody_serves_and_workers_that_disagree(cell):
    cell.launch(admission__max_requests=8, model="absent")
    cell.start_worker()
    cell.workers[0].wait_for(r" ready\.")
    stranded = chat.apply_async(["x"], queue="scans")

    _, found = findings(cell)

    assert "forebay worker --queues scans" in found["queues"]
    (limits,) = (line for line in cell.command("doctor")[1].splitlines() if "differ in admission.max_requests" in line)
    assert f"8 on forebay-{cell.workers[0].pid}@" in limits
    assert "'absent', which no server offers" in found["model"]
    stranded.revoke()


def test_bad_settings_a_wrong_key_and_a_dead_server_each_have_their_finding(cell):
    status, found = findings(cell, lease_second=3)
    assert (status, "Did you mean FOREBAY_LEASE_SECONDS?" in found["settings"]) == (2, True)

    cell.simulator.set(api_key="right")
    assert "Set server_api_key" in findings(cell, servers=cell.simulator.url)[1]["servers"]

    cell.simulator.set(fault="closed")
    status, found = findings(cell, servers=cell.simulator.url, redis_url=f"{cell.url}?wait_replicas=1")
    assert (status, "Start the server" in found["servers"], "0 are connected" in found["replication"]) == (
        3,
        True,
        True,
    )


def test_on_a_redis_with_no_config_the_advice_is_what_can_be_done_there(tmp_path, forebay_simulator):
    flags = ["--rename-command", "CONFIG", "", "--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"]
    with RedisServer(tmp_path, *flags) as managed, Cell(managed, forebay_simulator) as cell:
        _, found = findings(cell)
        assert found["persistence"].startswith("problem")
        assert all("your provider's settings" in found[check] for check in ("persistence", "eviction"))
        assert "CONFIG SET" not in str(found)
        said = cell.start_worker().output
        assert ("loses accepted jobs" in said, "maxmemory-policy volatile-lru" in said) == (True, True)

        (tmp_path / "replica").mkdir()
        with RedisServer(tmp_path / "replica", "--replicaof", "127.0.0.1", managed.port):
            eventually(lambda: managed.client.info()["connected_slaves"])
            assert findings(cell)[1]["persistence"].startswith("warning")
            assert "loses accepted jobs" not in cell.start_worker().output


@pytest.mark.parametrize(("login", "db"), [("", 0), ("", 1), ("app:secret@", 0)])
def test_redis_cluster_is_refused_by_name(tmp_path, forebay_simulator, login, db):
    user = ["--user", "app", "on", ">secret", "~*", "&*", "+@all", "-@dangerous"]
    with (
        RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port(), *user) as node,
        Cell(node, forebay_simulator, f"redis://{login}127.0.0.1:{node.port}/{db}") as cell,
    ):
        for command in ("worker", "doctor", "status"):
            status, said = cell.command(command, servers=forebay_simulator.url)
            assert (status, "is a Redis Cluster" in said) == (2, True), said
        with pytest.raises(ConfigurationError, match="is a Redis Cluster"):
            chat.delay("x")
