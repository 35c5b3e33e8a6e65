"""What an earlier release stored opens whole, and its work goes on."""

import json
import re
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from forebay import BlockingClient, errors
from forebay.fleet.hub.identity import requester_of
from forebay.fleet.hub.ledger import Ledger
from forebay.fleet.orders import Orders
from forebay.fleet.packing import unpack
from forebay.fleet.resources.endpoint import InferenceEndpoint
from forebay.tasks import chat
from tests.fleet.hubs import KEYS, START, Hub, cluster
from tests.stored import snapshots
from tests.stored.make_samples import EXTRACT, RUN, RUN_TO_TABLE
from tests.support.cell import text_of
from tests.support.gateway import Gateway
from tests.support.processes import FOREBAY, run


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def without_places(text):
    """A document's record says where its file is and when that was written, and both follow a copy."""
    return re.sub(r'"folder": ".*?"|"stamp": \[.*?\]', "", text)


def test_a_queue_and_a_gateways_store(cell, sample):
    ids = json.loads((sample / "ids.json").read_text())
    snapshots.load(cell.redis.client, sample / "redis.json")
    cell.start_worker(lease_seconds=2)
    acme = Gateway(cell, sample / "gateway", lease_seconds=2).caller(ids["key"])

    def result(name):
        return cell.app.AsyncResult(ids[name]).get(timeout=30)

    names = ["answered", "leased", "waiting", "delayed", "inbox"]
    assert [text_of(result(name)) for name in names] == names
    assert (result("chain"), result("chord")) == (7, 10)
    with pytest.raises(errors.InvalidParameters):
        result("failed")
    assert list(cell.letters()) == [ids["failed"]]
    assert chat.delay("answered", key="k").id == ids["answered"]
    assert text_of(acme.job(ids["gateway"], wait=30)["response"]["body"]) == "gateway"
    for name, expected in (("ended", ["r0", "r1"]), ("begun", ["r0", "r1", "slow"])):
        batch = acme.ended(acme.sdk.batches.retrieve(ids[name]))
        assert sorted(row["custom_id"] for row in acme.lines(batch.output_file_id)) == expected
    asked = [request.prompt for request in cell.simulator.requests if request.prompt != "ping"]
    assert sorted(asked) == sorted([*names[1:], "gateway", "slow"])
    assert {each["name"]: each["weight"] for each in cell.report("tenant", "list")["tenants"]}["acme"] == 3


@pytest.mark.parametrize("command", [RUN, RUN_TO_TABLE, EXTRACT], ids=lambda command: command[-1])
def test_a_journal_is_resumed(forebay_mock, sample, command):
    output = sample / command[-1]
    before = without_places(output.read_text())

    status, said = run([*FOREBAY, *command, "--model", "m"], cwd=sample)

    assert (status, len(forebay_mock.requests)) == (0, 1), said
    assert without_places(output.read_text()).startswith(before)
    assert output.read_text().count("\n") == before.count("\n") + 1


def test_a_recording_is_played_and_a_saved_replay_compared(forebay_mock, sample):
    forebay_mock.play(sample / "calls.jsonl")
    with BlockingClient() as client:
        assert client.chat("Name a city.").text == "Oslo"

    status, said = run([*FOREBAY, "replay", "calls.jsonl", "--compare", "replay.json"], cwd=sample)

    assert (status, len(forebay_mock.requests)) == (0, 2), said


def test_a_fleets_ledger_orders_and_requesters(sample):
    stored = json.loads((sample / "fleet.json").read_text())
    endpoint, later = InferenceEndpoint.model_validate(stored["endpoint"]), START + timedelta(hours=1.5)
    hub = Hub(endpoints=[endpoint], clusters=[cluster(at=later, pods=["p"])])
    hub.ledger = unpack(Ledger, stored["ledger"], "The sample")

    assert hub.turn(later) == {}

    assert [move.reason for move in hub.ledger.entries["a/x"].moves] == ["Placed"]
    assert [(charge.gpu_hours, charge.cost) for charge in hub.ledger.days] == [(3, 6)]
    assert [letter.type for letter in hub.ledger.letters] == ["usage.statement"]
    assert requester_of(endpoint, KEYS).username == "u"
    (order,) = unpack(Orders, stored["orders"], "The sample").work.endpoints
    assert (order.key, order.api_key) == ("a/x", KEYS.server_key(endpoint.metadata.uid))
