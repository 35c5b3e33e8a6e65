"""What an earlier release stored opens whole, and its work goes on."""

import hashlib
import json
import re
import shutil
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest

from forebay import BlockingClient, errors
from forebay.batch.documents.options import ExtractOptions
from forebay.batch.remote_output import output_at
from forebay.batch.rows.options import RowOptions
from forebay.fleet.hub.identity import requester_of
from forebay.fleet.hub.ledger import Ledger
from forebay.fleet.orders import Orders
from forebay.fleet.packing import unpack
from forebay.fleet.resources.endpoint import InferenceEndpoint
from forebay.schemas.loading import load_schema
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
    if "background" in ids:
        assert "kept" in acme.sdk.responses.retrieve(ids["response"]).output_text
        assert "background" in acme.response_at_its_end(ids["background"]).output_text
        assert len(list(acme.sdk.responses.input_items.list(ids["background"]))) == 3
        names.append("background")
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
    assert [event.type for event in hub.ledger.letters] == ["usage.statement"]
    assert requester_of(endpoint, KEYS).username == "u"
    (order,) = unpack(Orders, stored["orders"], "The sample").work.endpoints
    assert (order.key, order.api_key) == ("a/x", KEYS.server_key(endpoint.metadata.uid))


@pytest.mark.parametrize("sample", [Path(__file__).with_name("v1")], indirect=True)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_batch_that_was_begun_in_a_guessed_encoding_finishes(cell, sample, encoding):
    ids, client = json.loads((sample / "ids.json").read_text()), cell.redis.client
    snapshots.load(client, sample / "redis.json")
    (key,) = client.keys(f"*item:{ids['begun']}")
    (path,) = (each for each in sample.rglob(f"*{client.hget(key, 'input').decode()}") if each.is_file())
    size = path.write_bytes(path.read_text().replace('id": "slow"', 'id": "café"').encode(encoding))
    client.hset(key, mapping={"is_windows_1252": int(encoding == "cp1252"), "input_bytes": size})
    cell.start_worker(lease_seconds=2)
    acme = Gateway(cell, sample / "gateway", lease_seconds=2).caller(ids["key"])

    batch = acme.ended(acme.sdk.batches.retrieve(ids["begun"]))

    assert sorted(row["custom_id"] for row in acme.lines(batch.output_file_id)) == ["café", "r0", "r1"]


@pytest.mark.parametrize(
    ("name", "digests"),
    [
        ("invoice", ("892304c7accf", "1dcb3fade6f3")),
        ("receipt", ("dabdf2469482", "485ae3d58582")),
        ("bank_statement", ("fbd5290a3938", "7ae09d7858ac")),
    ],
)
def test_the_journals_of_the_shipped_schemas_keep_their_digests(name, digests):
    schema = load_schema(name)
    of_extract = ExtractOptions([schema], None, {}, 1, 1, False, None, None).format_1_digest

    assert (of_extract[:12], hashlib.sha256(RowOptions(schema=schema).fingerprint.encode()).hexdigest()[:12]) == digests


def test_a_stored_timeout_of_format_1_is_still_a_timeout(cell):
    error = {"exc_type": "WaitTimeout", "exc_message": ["late"], "exc_module": "forebay.runtime.waiting"}
    cell.redis.client.set("celery-task-meta-old", json.dumps({"status": "FAILURE", "result": error, "task_id": "old"}))

    with pytest.raises(TimeoutError, match=r"^late$"):
        cell.app.AsyncResult("old").get(timeout=10)


def test_a_journal_in_a_store_is_resumed():
    """The names of its parts are the format. One that is cut short, or of an older generation, is passed over."""
    journal, store = (Path(__file__).with_name("v2") / "answers.jsonl").read_bytes(), fsspec.filesystem("memory")
    parts = {"00000002aaaaaaaa-0-100": journal[:100], f"00000002aaaaaaaa-100-{len(journal)}": journal[100:]}
    parts |= {"00000001bbbbbbbb-0-3": b"old", "00000003cccccccc-0-9": b"torn"}
    store.pipe({f"/sample/answers.jsonl.journal/{name}": content for name, content in parts.items()})
    output = output_at("memory://sample/answers.jsonl")

    with output.opened():
        assert output.journal_path.read_bytes() == journal
    store.rm("/sample", recursive=True)
