import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import errors, gather
from forebay.protocol.chunks import Chunk, ChunkReader
from forebay.protocol.sse import SseReader
from tests.support.raw_server import DONE, event
from tests.support.recorded import recorded

line_text = st.text(st.characters(exclude_characters="\r\n", codec="utf-8"), max_size=8)
noise = st.lists(st.sampled_from([": ping", ":", "event: x", "id: 7", "retry: 5", "datum: x", " data: x"]), max_size=2)


@st.composite
def cut(draw, data):
    places = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[start:end] for start, end in pairwise([0, *places, len(data)])]


@st.composite
def wire(draw):
    """Events, and one of the many ways to write them."""
    events = draw(st.lists(st.lists(line_text, min_size=1, max_size=3), max_size=5))
    lines = []
    for data in events:
        for text in data:
            forms = [f"data: {text}"] + [f"data:{text}"] * (not text.startswith(" ")) + ["data"] * (not text)
            lines += [*draw(noise), draw(st.sampled_from(forms))]
        lines += [""] * draw(st.integers(1, 2))
    text = draw(st.sampled_from(["", "\ufeff"]))
    for line in lines:
        # A CR and then an empty line's LF would be one ending.
        text += line + draw(st.sampled_from(["\r\n", "\r"] + ["\n"] * (bool(line) or not text.endswith("\r"))))
    return ["\n".join(data).encode() for data in events], text.encode()


def read(pieces):
    reader = SseReader()
    return [data for piece in pieces for data in reader.feed(piece)]


def chunks_of(*pieces, choices=1):
    reader = ChunkReader(choices)
    chunks = [Chunk.model_validate(found) for piece in pieces for found in reader.feed(piece)]
    reader.end()
    return chunks


@given(wire(), st.data())
def test_events_are_the_same_however_they_are_written_and_cut(written, data):
    events, content = written

    assert read(data.draw(cut(content))) == events
    assert read(bytes([byte]) for byte in content) == events


@given(st.lists(st.sampled_from([b"data:", b"\r", b"\n", b" ", b"\xff", b"\xef\xbb\xbf", b"{}", b"[DONE]"])), st.data())
def test_any_bytes_read_the_same_in_pieces_and_never_pass_as_an_answer(parts, data):
    content = b"".join(parts)
    pieces = data.draw(cut(content))

    assert read(pieces) == read([content])
    with pytest.raises(errors.ResponseError):
        chunks_of(*pieces)


@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=4), min_size=1, max_size=4), st.data())
def test_a_stream_that_is_cut_anywhere_gives_the_whole_answer_or_an_error(words, data):
    content = b"".join(map(event, words[:-1])) + event(words[-1], "stop") + DONE
    assert gather(chunks_of(*data.draw(cut(content)))).text == "".join(words)

    for end in range(len(content)):
        if end == len(content) - len(DONE):
            assert gather(chunks_of(content[:end])).text == "".join(words)
        else:
            with pytest.raises(errors.StreamInterrupted):
                chunks_of(content[:end])


@pytest.mark.parametrize("end", [b"", DONE])
def test_every_choice_has_to_have_ended(end):
    with pytest.raises(errors.StreamInterrupted):
        chunks_of(event("a", "stop"), end, choices=2)
    assert len(chunks_of(event("a", "stop"), event("b", "stop", index=1), choices=2)) == 2


@pytest.mark.parametrize("start", [b"data: ", b"data: x\n"])
def test_an_endless_event_is_refused(start):
    with pytest.raises(errors.MalformedSse, match="over 1,000 bytes"):
        SseReader(1000).feed(start * 1000)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"data: {\n\n", errors.MalformedSse),
        (b"data: 7\n\n", errors.MalformedSse),
        (b'data: {"choices": [7]}\n\n', errors.MalformedSse),
        (b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', errors.MalformedSse),
        (b'data: {"error": "it broke"}\n\n', errors.InternalError),
        (event("", "abort"), errors.StreamInterrupted),
    ],
)
def test_a_bad_event_raises_though_done_follows(content, kind):
    with pytest.raises(kind):
        chunks_of(event("a") + content + DONE)


def test_vllms_recorded_streams_are_read():
    reply = gather(chunks_of(recorded("chat_stream_usage")["body"].encode()))
    assert reply.text
    assert reply.usage.completion_tokens > 1
    with pytest.raises(errors.InternalError, match="EngineCore"):
        chunks_of(recorded("engine_died_mid_stream")["body"].encode())
    with pytest.raises(errors.InvalidParameters):
        chunks_of(recorded("err_bad_schema_stream")["body"].encode())


def test_chunks_gather_into_choices_with_reasoning_logprobs_and_alternating_tool_calls():
    def call(index, **function):
        return {
            "delta": {
                "tool_calls": [
                    {"index": index, "function": function} | ({"id": f"c{index}"} if "name" in function else {})
                ]
            }
        }

    choices = [
        {"delta": {"role": "assistant", "reasoning": "Let "}, "logprobs": {"content": [1]}},
        {"index": 1, "delta": {"content": "other"}, "finish_reason": "stop"},
        {"delta": {"reasoning": "me see"}, "logprobs": {"content": [2]}},
        call(0, name="weather"),
        call(1, name="time"),
        call(0, arguments='{"city":'),
        call(0, arguments=' "Oslo"}') | {"finish_reason": "tool_calls"},
    ]
    chunks = [Chunk.model_validate({"choices": [choice], "novel": 5}) for choice in choices]
    before = [chunk.model_dump() for chunk in chunks]
    reply = gather(chunks)

    assert (reply.text, reply.reasoning, reply.novel, reply.answer[1]) == ("", "Let me see", 5, "other")
    assert [(call.id, call.function.name) for call in reply.tool_calls] == [("c0", "weather"), ("c1", "time")]
    assert json.loads(reply.tool_calls[0].function.arguments) == {"city": "Oslo"}
    assert (reply.choices[0].logprobs, reply.choices[0].finish_reason) == ({"content": [1, 2]}, "tool_calls")
    assert chunks[1].text == ""
    assert [chunk.model_dump() for chunk in chunks] == before
