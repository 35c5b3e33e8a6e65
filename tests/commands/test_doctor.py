import json

from forebay.tasks import chat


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
