import signal

import pytest

from forebay.gateway.files import records
from forebay.messages.build import make_job
from forebay.queue import producer
from tests.support.cell import text_of
from tests.support.gateway import ask, is_gone, line, refusal, rows
from tests.support.processes import RedisServer, eventually
from tests.support.relay import Relay

ROWS = 600


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server:
        yield server


@pytest.fixture
def slowly(cell):
    cell.simulator.set(slots=4, first_token_seconds=0.05)
    cell.launch(admission__find_limit=False)


def under_way(caller, batch, beyond=0):
    return caller.until(batch, lambda now: now.request_counts.completed > beyond).request_counts.completed


def assert_each_row_once(cell, caller, batch):
    cell.simulator.set(slots=256, first_token_seconds=0)
    batch = caller.ended(batch)
    output = [(row["custom_id"], text_of(row["response"]["body"])) for row in caller.lines(batch.output_file_id)]
    assert sorted(output) == sorted((f"r{n}", f"r{n}") for n in range(ROWS))
    assert batch.request_counts.model_dump() == {"total": ROWS, "completed": ROWS, "failed": 0}
    assert batch.usage.output_tokens == 16 * ROWS


def test_a_killed_gateway_goes_on_when_it_is_restarted_and_repeats_no_inference(cell, gateways, slowly):
    first = gateways(lease_seconds=1)
    batch = first.caller().start_batch(rows(ROWS))
    assert under_way(first.caller(), batch) < ROWS

    first.process.kill()

    assert_each_row_once(cell, gateways().caller(), batch)
    assert len(cell.simulator.requests) == ROWS


@pytest.mark.slow
def test_a_frozen_owner_is_replaced_and_cannot_write_when_it_wakes(cell, gateways, slowly):
    first = gateways(lease_seconds=1)
    batch = first.caller().start_batch(rows(ROWS))
    done = under_way(first.caller(), batch)
    first.signal_all(signal.SIGSTOP)
    second = gateways().caller()
    under_way(second, batch, done)

    first.signal_all(signal.SIGCONT)

    first.process.wait_for("no longer this gateway's")
    assert_each_row_once(cell, second, batch)


def test_a_replaced_owner_can_send_no_row(cell):
    job = make_job("forebay.chat", [ask("x")], job_id="batch_1-0", queue="forebay", lane="batch", tenant="a")

    assert producer.enqueue([job], fence={"id": "batch_1", "owner": "gone"}).run(cell.redis.client) == ["duplicate"]
    assert not cell.leftovers()


def test_a_replica_takes_over_any_number_of_batches(cell, gateways):
    first = gateways(gateway__max_batches=1)
    ann = first.tenant()
    orphan = ann.until(ann.start_batch(rows(3)), lambda now: now.in_progress_at)
    second = gateways(gateway__max_batches=1)
    ann, bob = second.tenant(ann.name), second.tenant()
    other = bob.until(bob.start_batch(rows(3)), lambda now: now.in_progress_at)
    first.stop()

    assert ann.ended(ann.sdk.batches.cancel(orphan.id)).request_counts.failed == 3
    assert bob.ended(bob.sdk.batches.cancel(other.id)).status == "cancelled"


def test_a_batch_whose_input_is_lost_still_gives_the_answers_that_it_has(cell, gateways, slowly, tmp_path):
    me = gateways().caller()
    batch = me.start_batch(rows(ROWS))
    done = under_way(me, batch)
    (tmp_path / "files/v1/files" / batch.input_file_id).unlink()

    batch = me.ended(me.sdk.batches.cancel(batch.id))

    assert (batch.status, batch.errors.data[0].code) == ("cancelled", "file_not_found")
    assert len(me.lines(batch.output_file_id)) == batch.request_counts.completed >= done


@pytest.mark.slow
def test_a_failed_try_at_the_result_files_leaves_no_copy(cell, gateways, slowly, tmp_path):
    gateway = gateways()
    me, store = gateway.caller(), tmp_path / "files/v1"
    batch = me.start_batch(line("bad", ask("")) + rows(ROWS))
    under_way(me, batch)
    (segment,) = store.glob("journals/*/*.error")
    segment.rename(tmp_path / "away")
    cell.simulator.set(slots=256, first_token_seconds=0)

    gateway.process.wait_for("stops, and goes on")

    eventually(lambda: [path.name for path in store.glob("files/*")] == [batch.input_file_id])
    (tmp_path / "away").rename(segment)
    assert len(me.lines(me.ended(batch).output_file_id)) == ROWS


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_gateway_that_stops_hands_its_batches_over_without_waiting_for_the_lease(cell, gateways, slowly, how):
    first = gateways(lease_seconds=600)
    batch, feeding = first.caller().start_batch(rows(ROWS)), first.feeding_process()
    second = gateways()
    under_way(first.caller(), batch)

    first.process.signal(how)

    assert first.process.wait() == (0 if how == signal.SIGTERM else -how)
    eventually(lambda: is_gone(feeding))
    assert_each_row_once(cell, second.caller(), batch)


def test_a_gateway_exits_if_its_feeding_process_dies(gateways):
    gateway = gateways()

    gateway.feeding_process().kill()

    assert gateway.process.wait() == 1
    assert "The process that feeds batches ended" in gateway.process.output


@pytest.mark.slow
def test_a_commit_whose_reply_is_lost_counts_once(cell, gateways, slowly):
    with Relay(cell.redis) as relay:
        is_lost = relay.lose("commit_rows")
        me = gateways(redis_url=relay.url).caller()
        batch = me.start_batch(rows(ROWS))

        assert is_lost.wait(30)
        assert_each_row_once(cell, me, batch)


@pytest.mark.slow
def test_outages_of_redis_and_of_the_store_are_refused_as_such_and_lose_nothing(cell, gateways, slowly, tmp_path):
    gateway = gateways()
    me = gateway.caller()
    batch = me.start_batch(rows(ROWS))
    done = under_way(me, batch)

    cell.redis.kill()
    assert refusal(me.chat()) == refusal(me.http.get("/readyz")) == (503, "queue_unavailable")
    assert me.http.get("/healthz").status_code == 200
    cell.redis.start()
    eventually(lambda: me.chat().status_code == 200)
    assert under_way(me, batch, done) < ROWS

    gateway.signal_all(signal.SIGSTOP)
    (tmp_path / "files").rename(tmp_path / "away")
    (tmp_path / "files").touch()
    gateway.signal_all(signal.SIGCONT)
    gateway.process.wait_for("stops, and goes on")
    assert refusal(me.http.post("/v1/files", files={"file": b"x"})) == (503, "store_unavailable")
    (tmp_path / "files").unlink()
    (tmp_path / "away").rename(tmp_path / "files")
    assert_each_row_once(cell, me, batch)


def test_a_killed_gateways_permits_come_back(cell, gateways):
    first, second = gateways(lease_seconds=1), gateways(lease_seconds=1)
    cell.simulator.set(token_seconds=0.05, output_tokens=9000)
    with first.caller().http.stream("POST", "/v1/completions", json={"prompt": "x", "stream": True}):
        assert "counts" in cell.leftovers()
        first.process.kill()

    assert second.url
    cell.until_idle()


@pytest.mark.slow
def test_all_is_removed_after_the_retention(cell, gateways, tmp_path):
    gateway = gateways(gateway__keep_seconds=3)
    cell.launch()
    me = gateway.caller()

    assert me.run_batch(rows(2)).output_file_id

    eventually(lambda: not cell.redis.client.keys("forebay:v1:gateway:[^m]*"))
    assert [path for path in (tmp_path / "files").rglob("*") if path.is_file()] == []
    assert records.page(None, records.BATCH_KIND, None, 9).run(cell.redis.client) == []


def test_a_bad_start_says_why(cell, gateways, tmp_path):
    (tmp_path / "taken").touch()
    expected = {
        "Cannot write to gateway.files_url": {"gateway__files_url": tmp_path / "taken"},
        "Bad setting gateway.files_url": {"gateway__files_url": "nowhere://x"},
        "Cannot listen on 127.0.0.1": {"flags": ["--port", cell.redis.port]},
        "another tenant or the operator": {"tenants__a__api_key": "same-key", "gateway__operator_key": "same-key"},
    }

    for words, gateway in [(words, gateways(**options)) for words, options in expected.items()]:
        assert gateway.process.wait() == 2
        assert words in gateway.process.output
        assert "Traceback" not in gateway.process.output
