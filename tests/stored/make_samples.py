"""Makes a sample of every stored format: python -m tests.stored.make_samples v2

Run it when a format gets a new version. The samples of a released one are never changed.
"""

import json
import shutil
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from celery import Celery, chain, chord

from forebay import BlockingClient
from forebay.fleet.hub import dispatch
from forebay.fleet.hub.redis_sync import Backlog
from forebay.fleet.packing import pack
from forebay.simulator.mock import Mock
from forebay.simulator.threaded import Simulator
from forebay.tasks import chat
from tests.documents.pages import BLUE, RED, page, saved
from tests.fleet.hubs import KEYS, START, Hub, cluster, endpoint
from tests.stored import snapshots
from tests.support.cell import Cell
from tests.support.gateway import Gateway, ask, line, rows
from tests.support.processes import FOREBAY, RedisServer, run

RUN = ["run", "prompts.csv", "-o", "answers.jsonl"]
RUN_TO_TABLE = ["run", "prompts.csv", "-o", "answers.csv"]
EXTRACT = ["extract", "scans", "--schema", "total:number", "-o", "records.jsonl"]


def make_queue(folder):
    """As it stands after a crash of its worker and its gateway, with work at every stage."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        RedisServer(scratch) as redis,
        Simulator(token_seconds=0.01) as simulator,
        Cell(redis, simulator) as cell,
    ):
        worker, gateway = cell.start_worker(lease_seconds=2), Gateway(cell, folder / "gateway", lease_seconds=2)
        acme = gateway.tenant("acme", weight=3, token_budget=10**9)
        jobs = {"answered": chat.delay("answered", key="k"), "failed": chat.delay("failed", temperature=-1)}
        for job in jobs.values():
            job.get(timeout=30, propagate=False)
        batches = {"ended": acme.run_batch(rows(2))}
        batches["begun"] = acme.start_batch(rows(2) + line("slow", ask("slow", min_tokens=3000)))
        acme.until(batches["begun"], lambda now: now.request_counts.completed == 2)
        jobs["leased"] = chat.delay("leased", min_tokens=3000)
        simulator.wait_until(lambda: simulator.in_flight == 2)
        worker.kill()
        gateway_job = acme.submit("gateway").json()["id"]
        responses = {"response": acme.sdk.responses.create(model="simulator", input="kept")}
        responses["background"] = acme.sdk.responses.create(
            model="simulator", input="background", previous_response_id=responses["response"].id, background=True
        )
        gateway.process.kill()
        jobs["waiting"] = chat.delay("waiting", lane="sheddable", tenant="a:b")
        jobs["delayed"] = chat.delay("delayed", countdown=2)
        jobs["chain"] = chain(cell.task("add", 1, 2), cell.task("add", 4)).delay()
        jobs["chord"] = chord([cell.task("add", 1, 2), cell.task("add", 3, 4)], cell.task("shared_total")).delay()
        with Celery(broker=cell.url, set_as_current=False) as plain:
            jobs["inbox"] = plain.send_task("forebay.chat", [ask("inbox")], queue="forebay")
        snapshots.save(redis.client, folder / "redis.json")
    ids = {name: each.id for name, each in (jobs | batches | responses).items()}
    (folder / "ids.json").write_text(json.dumps(ids | {"gateway": gateway_job, "key": acme.key}, indent=1) + "\n")


def make_files(folder):
    """Each journal has the first of two results."""
    (folder / "prompts.csv").write_text("id,prompt\na,first\nb,second\n")
    (folder / "scans").mkdir()
    for name, colour in (("a.png", RED), ("b.png", BLUE)):
        (folder / "scans" / name).write_bytes(saved(page(colour), "PNG"))
    with Mock() as mock:
        server = ["--server", mock.url, "--model", "m"]
        for command in (RUN, RUN_TO_TABLE, EXTRACT):
            assert run([*FOREBAY, *command, *server, "--limit", "1"], cwd=folder)[0] == 0
        mock.reply("Oslo")
        with BlockingClient(mock.url, model="m", record={"path": folder / "calls.jsonl", "bodies": True}) as client:
            client.chat("Name a city.")
        assert run([*FOREBAY, "replay", "calls.jsonl", *server, "-o", "replay.json"], cwd=folder)[0] == 0
    records = folder / EXTRACT[-1]
    records.write_text(records.read_text().replace(str(folder.resolve()), "/elsewhere"))


def make_fleet(folder):
    """The ledger, one cluster's orders, and the endpoint with its signed requester, an hour after it was placed."""
    hub, later = Hub(endpoints=[endpoint()]), START + timedelta(hours=1)
    hub.turn()
    hub.turn(later, clusters=[cluster(at=later, pods=["p"])])
    orders = dispatch.orders_for(hub.snapshot, hub.ledger, KEYS, Backlog({"a/x": 7}, 1), ())["east"]
    stored = {"ledger": pack(hub.ledger), "orders": pack(orders), "endpoint": hub.snapshot.endpoints[0].wire()}
    (folder / "fleet.json").write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1])
    target.mkdir()
    try:
        make_queue(target)
        make_files(target)
        make_fleet(target)
    except BaseException:
        shutil.rmtree(target)
        raise
