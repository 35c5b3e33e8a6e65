import asyncio

import pytest

from forebay import Client, errors, gather
from tests.support.raw_server import DONE, FINE, STREAM_HEAD, event, raw_server, reply, until

AT_ONCE = {"retry": {"waits": [0, 0]}}
WHOLE = STREAM_HEAD + event("a") + event("b", "stop") + DONE
ERROR = b'data: {"error": {"message": "The engine died", "code": 500}}\n\n'


async def test_a_stream_gives_what_a_whole_reply_does(forebay_simulator):
    async with Client(forebay_simulator.url) as client:
        whole = await client.chat("één twee")
        stream = client.stream("één twee")
        chunks = [chunk async for chunk in stream]
        gathered = await client.stream(prompt="één twee").reply()
        with_usage = [chunk async for chunk in client.stream("x", stream_options={"include_usage": True})]

    assert "".join(chunk.text for chunk in chunks) == gather(chunks).text == gathered.text == whole.text
    assert all(chunk.choices for chunk in chunks)
    assert (chunks[-1].finish_reason, stream.usage, gathered.usage) == ("stop", whole.usage, whole.usage)
    assert (with_usage[-1].choices, with_usage[-1].usage.completion_tokens) == ([], 16)
    assert forebay_simulator.requests[2].path == "/v1/completions"


async def leave_the_loop(stream):
    async for _ in stream:
        break


async def raise_in_the_loop(stream):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async for _ in stream:
            raise ZeroDivisionError


async def cancel(stream):
    await anext(stream)
    reading = asyncio.create_task(anext(aiter(stream)))
    await reading
    await stream.aclose()


async def time_out(stream):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(stream.reply(), 0.2)


@pytest.mark.parametrize("leave", [leave_the_loop, raise_in_the_loop, cancel, time_out])
async def test_leaving_a_stream_closes_its_request(forebay_simulator, leave):
    forebay_simulator.set(output_tokens=30_000, token_seconds=0.01)
    async with Client(forebay_simulator.url) as client:
        stream = client.stream("long")
        await leave(stream)
        await until(forebay_simulator, lambda: forebay_simulator.requests and not forebay_simulator.in_flight)

        with pytest.raises(errors.StreamInterrupted, match="closed"):
            [chunk async for chunk in stream]
    assert [request.status for request in forebay_simulator.requests] == [None]


async def test_a_stream_that_is_dropped_closes_its_request(forebay_simulator):
    forebay_simulator.set(output_tokens=30_000, token_seconds=0.01)
    async with Client(forebay_simulator.url) as client:
        await anext(client.stream("long"))
        await until(forebay_simulator, lambda: not forebay_simulator.in_flight)
    assert forebay_simulator.requests[0].status is None


async def test_a_slow_reader_holds_the_server_back_and_is_not_timed_out():
    written, is_held = 0, asyncio.Event()

    async def flood(writer):
        nonlocal written
        writer.write(STREAM_HEAD)
        while not is_held.is_set() and written < 100_000:
            writer.write(event("x" * 1000))
            written += 1
            try:
                await asyncio.wait_for(writer.drain(), 2.5)
            except TimeoutError:
                is_held.set()
        return event("", "stop") + DONE

    async with raw_server(flood) as server, Client(server.url, request_timeout_seconds=2.4) as client:
        stream = client.stream("x")
        await anext(stream)
        await asyncio.wait_for(is_held.wait(), 30)

        assert written < 20_000
        assert len([chunk async for chunk in stream]) == written


@pytest.mark.parametrize("first", [reply(500, {}), STREAM_HEAD, STREAM_HEAD + ERROR + DONE, b""])
async def test_a_stream_is_retried_before_its_first_chunk(first):
    async with raw_server(first, WHOLE) as server, Client(server.url, **AT_ONCE) as client:
        assert (await client.stream("x").reply()).text == "ab"
    assert len(server.bodies) == 2


CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(event("a")), event("a"))


@pytest.mark.parametrize(
    ("first", "kind"),
    [
        (STREAM_HEAD + event("a"), errors.StreamInterrupted),
        (CHUNKED, errors.StreamInterrupted),
        (STREAM_HEAD + event("a") + ERROR + DONE, errors.InternalError),
        (STREAM_HEAD + event("a") + b"data: <html>\n\n", errors.MalformedSse),
    ],
)
async def test_after_its_first_chunk_a_broken_stream_raises_and_is_not_sent_again(first, kind):
    has_read = asyncio.Event()

    async def answer(writer):
        writer.write(first)
        await has_read.wait()

    async with raw_server(answer, WHOLE) as server, Client(server.url, **AT_ONCE) as client:
        stream = client.stream("x")
        assert (await anext(stream)).text == "a"
        has_read.set()
        for _ in range(2):
            with pytest.raises(kind):
                await anext(stream)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("settings", "kind", "name"),
    [
        ({"http": {"read_seconds": 0.5}}, errors.ReadTimeout, "http.read_seconds"),
        ({"request_timeout_seconds": 0.5}, errors.GenerationTimeout, "request_timeout_seconds"),
    ],
)
async def test_a_stream_that_stalls_times_out(settings, kind, name):
    async def stall(writer):
        writer.write(STREAM_HEAD + event("a"))
        await asyncio.Future()

    async with raw_server(stall) as server, Client(server.url, **settings) as client:
        with pytest.raises(kind, match=rf"{name}, 0\.5 s"):
            await client.stream("x").reply()


async def test_done_ends_a_stream_whose_connection_stays_open():
    async def linger(writer):
        writer.write(WHOLE)
        await asyncio.Future()

    async with raw_server(linger) as server, Client(server.url) as client:
        assert (await client.stream("x").reply()).text == "ab"


async def test_a_whole_reply_to_a_streamed_request_is_one_chunk():
    async with raw_server(FINE) as server, Client(server.url) as client:
        assert [chunk.text async for chunk in client.stream("x")] == ["fine"]


async def test_a_reply_is_whole_though_some_chunks_were_read(forebay_simulator):
    async with Client(forebay_simulator.url) as client, client.stream("x") as stream:
        await anext(stream)
        await anext(stream)
        assert (await stream.reply()).text == (await client.chat("x")).text


async def test_a_key_is_cut_from_an_error_inside_a_stream():
    answer = STREAM_HEAD + b'data: {"error": {"message": "Bad key secret-key", "code": 400}}\n\n'
    async with raw_server(answer) as server, Client(server.url, server_api_key="secret-key") as client:
        with pytest.raises(errors.InvalidParameters) as raised:
            await client.stream("x").reply()
    assert (raised.value.message, "secret" in str(raised.value.body)) == ("Bad key [key]", False)


async def test_what_is_sent_later_is_what_was_given(forebay_simulator):
    messages = [{"role": "user", "content": "given"}]
    async with Client(forebay_simulator.url) as client, client.batcher() as batcher:
        calls = client.stream(messages).reply(), batcher.submit(messages)
        messages[0]["content"] = "changed"
        await asyncio.gather(*calls)
    assert [request.prompt for request in forebay_simulator.requests] == ["given"] * 2
