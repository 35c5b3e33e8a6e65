"""Workers that follow the fleet's servers, and the commands where there is no hub."""

import asyncio
import json
from datetime import date

import pytest

from forebay.queue import directory
from forebay.queue.admin.usage import GpuUsage, today, write_gpu_usage
from forebay.queue.connection import connect_async
from forebay.queue.records import encode_name
from forebay.queue.scripts import ScriptCall
from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, run


def on_redis(cell, write, *arguments):
    async def work():
        async with connect_async(cell.url) as client:
            await write(client, *arguments)

    asyncio.run(work())


def test_a_worker_follows_its_tenants_servers_with_their_keys_and_keeps_them_if_the_list_goes(cell, simulators):
    (first, second, foreign), models = simulators(3, api_key="their-key"), ["simulator", "loading"]
    others = {"b": {foreign.url: "their-key"}}
    on_redis(cell, directory.publish, {"a": {first.url: "their-key"}} | others, models)
    cell.start_worker(servers="fleet://a")
    assert text_of(chat.delay("one").get(timeout=30)) == "one"
    waiting = chat.delay("two", model="loading")

    second.set(model="loading")
    on_redis(cell, directory.publish, {"a": {second.url: "their-key"}} | others, models)
    assert text_of(waiting.get(timeout=30)) == "two"
    cell.redis.client.delete("forebay:v1:directory")
    second.set(model="later")

    assert text_of(chat.delay("three", model="later").get(timeout=30)) == "three"
    assert foreign.hits == 0


def test_the_gateway_knows_a_published_model_whatever_is_in_its_name(cell):
    on_redis(cell, directory.publish, {}, ["org/model:v1"])

    assert ScriptCall("may_name_model", {"model": encode_name("org/model:v1"), "most": 0}, bool).run(cell.redis.client)


def test_usage_shows_gpu_hours_beside_the_tokens(cell):
    day = today(cell.redis.client)
    totals = [GpuUsage(day, "a", "h100", "spot", 1.5, 3), GpuUsage(day, "a", "h100", "reserved", 2.0, 8.0)]
    on_redis(cell, write_gpu_usage, [*totals, *totals, GpuUsage(date(2020, 1, 1), "a", "h100", "spot", 9.0, 9.0)])

    report = cell.report("usage", "--by", "tenant")

    assert (report["usage"], report["gpus"]) == ([], [{"tenant": "a", "gpu_hours": 3.5, "cost": 11}])
    assert cell.command("usage")[1].splitlines()[-1].split() == ["total", "3.5000", "11.0000"]
    rows = cell.command("usage", "--csv", "--gpus", "--by", "tier")[1].removeprefix("\ufeff").replace('"', "").split()
    assert rows[:2] == ["tier,gpu_hours,cost", "reserved,2.000000,8.000000"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "status", "complaint"),
    [
        (None, 2, "no such file"),
        ("a: [", 2, "not valid YAML"),
        ("just words", 2, "Cannot use"),
        ("closed", 3, "Cannot reach"),
    ],
)
def test_a_bad_kubeconfig_gets_one_line(tmp_path, content, status, complaint):
    path = tmp_path / "kubeconfig"
    if content == "closed":
        parts = {
            "cluster": {"server": f"https://127.0.0.1:{free_port()}"},
            "user": {"token": "t"},
            "context": {"cluster": "a", "user": "a"},
        }
        content = json.dumps(
            {f"{name}s": [{"name": "a", name: part}] for name, part in parts.items()} | {"current-context": "a"}
        )
    if content:
        path.write_text(content)

    result = run([*FOREBAY, "fleet", "gpus", "--kubeconfig", path])

    assert (result[0], len(result[1].splitlines())) == (status, 1)
    assert complaint in result[1]
