import asyncio
import json
import sqlite3
import sys
import uuid
from contextlib import closing

import numpy
import pytest
from pyarrow import parquet

from forebay import BlockingClient, Client, errors
from forebay.sinks import Embedded, ParquetSink
from tests.support.processes import ROOT, run, variables
from tests.support.raw_server import until


async def test_many_keeps_the_order_the_bound_and_an_error_for_each_item(forebay_simulator):
    forebay_simulator.set(token_seconds=0.002, output_tokens=100)
    requests = [{"messages": [{"role": "user", "content": str(n)}], "max_tokens": 60 - n} for n in range(40)]
    requests[3], requests[7] = 7, requests[7] | {"temperature": -1}
    async with Client(forebay_simulator.url) as client:
        results = await client.many(iter(requests), concurrency=5)
        assert await client.many([]) == []
        assert len((await client.many(["a"], kind="embed"))[0].vector) == 16
        with pytest.raises(errors.InvalidParameters, match="list of requests"):
            await client.many("one prompt")

    assert [n for n, result in enumerate(results) if isinstance(result, errors.InvalidParameters)] == [3, 7]
    assert all(result.text.split()[1] == str(n) for n, result in enumerate(results) if n not in (3, 7))
    assert forebay_simulator.peak_in_flight == 5


async def test_cancelling_many_closes_its_requests(forebay_simulator):
    forebay_simulator.set(fault="hang")
    async with Client(forebay_simulator.url) as client:
        call = asyncio.create_task(client.many(["x"] * 50, concurrency=4))
        await until(forebay_simulator, lambda: forebay_simulator.in_flight == 4)
        call.cancel()
        await until(forebay_simulator, lambda: not forebay_simulator.in_flight)
    assert len(forebay_simulator.requests) == 4


async def test_a_batch_goes_when_it_is_full_or_flushed_and_an_urgent_request_at_once(forebay_simulator):
    async with (
        Client(forebay_simulator.url) as client,
        client.batcher(max_batch_size=3, batch_timeout_seconds=999) as batcher,
    ):
        replies = [batcher.submit(prompt) for prompt in "ab"]
        await batcher.submit("urgent", urgent=True)
        assert (batcher.queue_depth, [request.prompt for request in forebay_simulator.requests]) == (2, ["urgent"])

        replies += [batcher.submit(prompt) for prompt in "cd"]
        await asyncio.gather(*replies[:3])
        assert (batcher.queue_depth, replies[3].done()) == (1, False)
        await batcher.flush()
        assert [reply.result().text.split()[1] for reply in replies] == list("abcd")
        last = batcher.submit("e", temperature=-1)

    assert isinstance(last.exception(), errors.InvalidParameters)
    with pytest.raises(errors.ConfigurationError, match="closed"):
        batcher.submit("f")


async def test_a_batch_that_is_not_full_goes_after_its_timeout(forebay_simulator):
    async with Client(forebay_simulator.url) as client, client.batcher(batch_timeout_seconds=0.01) as batcher:
        for prompt in "ab":
            assert prompt in (await batcher.submit(prompt)).text


async def test_the_batcher_bounds_its_batches_and_its_queue(forebay_simulator):
    forebay_simulator.set(fault="hang")
    bounds = {"max_batch_size": 2, "max_concurrent_batches": 2, "max_queue_depth": 3}
    async with Client(forebay_simulator.url) as client, client.batcher(**bounds) as batcher:
        replies = [batcher.submit(str(n)) for n in range(7)]
        with pytest.raises(errors.QueueFull, match="max_queue_depth"):
            batcher.submit("too many")
        batcher.submit("urgent", urgent=True)
        await until(forebay_simulator, lambda: forebay_simulator.in_flight == 5)
        replies[0].cancel()
        replies[6].cancel()
        await until(forebay_simulator, lambda: forebay_simulator.in_flight == 4)
        forebay_simulator.set(fault="none")

    assert sorted(request.prompt for request in forebay_simulator.requests if request.status) == [*"12345", "urgent"]


@pytest.mark.parametrize("bad", [{"max_batch_size": 0}, {"batch_timeout_seconds": -1}, {"kind": "talk"}])
async def test_an_impossible_batcher_is_refused(forebay_simulator, bad):
    async with Client(forebay_simulator.url) as client:
        with pytest.raises(errors.InvalidBatchConfig, match=next(iter(bad))):
            client.batcher(**bad)


async def test_embeddings_reach_a_sink_in_order_and_a_bad_text_fails_alone(forebay_simulator):
    class Collecting(list):
        async def write(self, records):
            self.extend(records)

    forebay_simulator.set(max_model_len=100)
    documents = [{"id": n, "text": "x" * 999 if n == 5 else f"text {n}", "page": n} for n in range(100)]
    async with Client(forebay_simulator.url) as client:
        report = await client.embed_into(sink := Collecting(), documents, batch_size=4, concurrency=2)
        assert sink[-1] == (99, (await client.embed("text 99")).vector, {"page": 99})
        with pytest.raises(errors.InputError, match="Document 2"):
            await client.embed_into(Collecting(), [("a", "b"), "no id"])
        with pytest.raises(errors.InvalidModel):
            await client.embed_into(Collecting(), documents, model="other")

    assert [record.id for record in sink] == [n for n in range(100) if n != 5]
    assert (report.written, {n: type(error) for n, error in report.failed.items()}) == (99, {5: errors.PromptTooLong})


def test_the_parquet_sink_keeps_ids_vectors_and_metadata(forebay_simulator, tmp_path):
    path = tmp_path / "vectors.parquet"
    with BlockingClient(forebay_simulator.url) as client, closing(sqlite3.connect(":memory:")) as database:
        with ParquetSink(path) as sink:
            client.embed_into(sink, database.execute("select 1, 'one'"))
            client.embed_into(sink, [("é", "two", {"tags": ["ü"]})])
            assert not path.exists()
        vector = client.embed("two").vector

    rows = parquet.read_table(path).to_pylist()
    assert [(row["id"], json.loads(row["metadata"])) for row in rows] == [("1", {}), ("é", {"tags": ["ü"]})]
    assert rows[1]["vector"] == vector
    with pytest.raises(errors.InputError, match="exists"):
        ParquetSink(path)


def test_a_sink_that_fails_keeps_its_rows_and_the_file_that_was_there(tmp_path):
    path = tmp_path / "vectors.parquet"
    path.write_bytes(b"earlier")

    def write_two_sizes():
        with ParquetSink(path, overwrite=True) as sink:
            sink.write([Embedded("a", [1, 2], {})])
            sink.write([Embedded("b", [1], {})])

    with pytest.raises(errors.InputError, match="'b' has 1"):
        write_two_sizes()
    assert path.read_bytes() == b"earlier"
    assert parquet.read_table(next(tmp_path.glob("*.partial"))).num_rows == 1


@pytest.mark.slow
def test_the_search_example_finds_a_text_by_its_own_vector(forebay_simulator, tmp_path):
    text = "A forebay is the pool that feeds a turbine."
    command = [sys.executable, ROOT / "examples" / "search.py", text]
    status, output = run(command, cwd=tmp_path, env=variables(servers=forebay_simulator.url))

    assert status == 0, output
    assert output.splitlines()[0] == f"1.00  {text}"


async def test_generators_that_reuse_their_objects_and_values_from_a_data_frame(forebay_simulator, tmp_path):
    def requests(messages):
        for word in "ab":
            messages[0]["content"] = word
            yield messages

    def documents(metadata):
        for page, (name, text) in enumerate([(uuid.UUID(int=1), "a"), (numpy.int64(7), "b"), ("empty", None)]):
            metadata["page"] = numpy.int64(page)
            yield name, text, metadata

    async with Client(forebay_simulator.url) as client:
        assert [one.text.split()[1] for one in await client.many(requests([{"role": "user"}]))] == ["a", "b"]
        with ParquetSink(tmp_path / "v") as sink:
            report = await client.embed_into(sink, documents({"gap": float("nan")}))
        with pytest.raises(errors.InvalidParameters, match="request_timeout_seconds"):
            await client.chat("x", timeout=1)

    assert list(report.failed) == ["empty"]
    assert [(row["id"][-1], row["metadata"]) for row in parquet.read_table(tmp_path / "v").to_pylist()] == [
        ("1", '{"gap": null, "page": 0}'),
        ("7", '{"gap": null, "page": 1}'),
    ]
