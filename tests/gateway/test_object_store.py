"""Two replicas on a real S3 server."""

import hashlib
import signal

import pytest

from benchmarks.gateway.rig import bucket_of, object_store
from tests.gateway.test_durability import ROWS, assert_each_row_once, under_way
from tests.gateway.test_responses import conversation_sent, create, move_to_the_store
from tests.support.gateway import refusal, rows
from tests.support.ports import free_port
from tests.support.processes import eventually
from tests.support.programs import program


@pytest.mark.slow
def test_files_and_a_batch_outlive_the_replica_that_took_them(cell, gateways, tmp_path):
    cell.simulator.set(slots=4, first_token_seconds=0.05)
    cell.launch(admission__find_limit=False)
    content = hashlib.shake_256(b"seed").digest(20_000_000)
    with object_store(program("weed"), tmp_path, free_port) as store:
        first, wrong = gateways(env=store, lease_seconds=1), gateways(env=store | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        me = first.caller()
        large, empty, batch = me.upload(content), me.upload(b""), me.start_batch(rows(ROWS))
        assert refusal(me.http.post("/v1/files", files={"file": content}))[0] == 400
        assert under_way(me, batch) < ROWS

        first.signal_all(signal.SIGKILL)

        me = gateways(env=store).caller()
        assert_each_row_once(cell, me, batch)
        is_whole = me.sdk.files.content(large.id).content == content
        assert (is_whole, me.sdk.files.content(empty.id).content) == (True, b"")
        for file in me.sdk.files.list():
            me.sdk.files.delete(file.id)
        eventually(lambda: bucket_of(store).find("forebay/files") == [], every=0.2)
        assert bucket_of(store).list_multipart_uploads("forebay") == []
        assert (wrong.process.wait(), "Cannot write to gateway.files_url" in wrong.process.output) == (2, True)


@pytest.mark.slow
def test_a_conversation_goes_on_at_another_replica_from_the_store(cell, gateways, tmp_path):
    with object_store(program("weed"), tmp_path, free_port) as store:
        first = gateways(env=store)
        earlier = create(first.caller(), "one")
        move_to_the_store(cell)
        parts = [name.split(f"{earlier.id}/")[1].split("-")[0] for name in bucket_of(store).find("forebay/files")]
        assert parts == ["input", "response"]

        first.signal_all(signal.SIGKILL)

        me = gateways(env=store).caller()
        assert me.sdk.responses.retrieve(earlier.id) == earlier
        create(me, "two", previous_response_id=earlier.id, store=False)
        assert conversation_sent(cell) == [("user", "one"), ("assistant", earlier.output_text), ("user", "two")]
        me.sdk.responses.delete(earlier.id)
        eventually(lambda: bucket_of(store).find("forebay/files") == [], every=0.2)
