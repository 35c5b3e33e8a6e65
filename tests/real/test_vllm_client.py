"""Every call of the client, on real vLLM."""

import json
import re
import struct
import sys
from typing import Literal

import httpx
import pytest
from pydantic import BaseModel

from forebay import BlockingClient, errors, gather
from forebay.batch.rows.short_rows import CHAT_FIELDS
from forebay.tasks import chat
from tests.real.conftest import CHAT_MODEL, EMBEDDING_MODEL, KEY, needs_vllm
from tests.support.processes import FOREBAY, ROOT, eventually, run, variables

pytestmark = needs_vllm

SHORT = {"max_tokens": 4, "temperature": 0}


class Verdict(BaseModel):
    sky: Literal["zebra", "plinth"]


@pytest.fixture
def client(chat_server, embedding_server):
    with BlockingClient([chat_server, embedding_server], server_api_key=KEY) as client:
        yield client


def test_a_stream_gathers_into_what_the_whole_reply_is(client):
    asked = SHORT | {"logprobs": True, "top_logprobs": 2, "top_k": 5, "min_p": 0.01, "repetition_penalty": 1.1}
    whole, streamed = client.chat("Hi", **asked), client.stream("Hi", **asked).reply()

    assert (streamed.text, streamed.usage.total_tokens) == (whole.text, whole.usage.total_tokens)
    assert [len(reply.choices[0].logprobs["content"]) for reply in (whole, streamed)] == [4, 4]
    assert gather(client.stream(prompt="One, two,", **SHORT)).text == client.complete("One, two,", **SHORT).text
    assert len(client.stream("Hi", n=2, max_tokens=2).reply().choices) == 2


def test_guided_requests_are_constrained(client):
    def answer(**guidance):
        return client.chat("Is the sky blue?", max_tokens=24 if guidance else 4, temperature=0, **guidance)

    assert not answer().text.startswith(("zebra", "plinth", "7"))
    assert answer(guided_choice=["zebra", "plinth"]).text in ("zebra", "plinth")
    assert re.fullmatch(r"7\d-q", answer(guided_regex=r"7\d-q").text)
    assert answer(guided_grammar='root ::= "plinth!"').text == "plinth!"
    assert isinstance(answer(guided_json=Verdict).parsed, Verdict)
    assert isinstance(client.parse(Verdict, "Is the sky blue?", max_tokens=24, temperature=0), Verdict)
    with pytest.raises(errors.InvalidOutput, match="max_tokens"):
        client.parse(Verdict, "Is the sky blue?", max_tokens=2)


def test_an_answer_that_the_context_cut_off_is_told_from_one_that_max_tokens_did(client):
    room = client.tokenize("x").max_model_len
    asked = {"prompt": client.tokenize("a").tokens[-1:] * (room - 3), "ignore_eos": True, "logprobs": 0}

    assert client.complete(**asked, max_tokens=3).choices[0].finish_reason == "length"
    with pytest.raises(errors.TruncatedOutput, match="after 3 tokens by the end of the context"):
        client.complete(**asked, max_tokens=None)
    assert client.chat("Hi", max_tokens=2, n=2, ignore_eos=True).usage.completion_tokens == 4


def test_a_short_row_can_set_every_field_of_a_chat_that_shapes_its_answer(chat_server):
    schemas = httpx.get(f"{chat_server}/openapi.json", trust_env=False).json()["components"]["schemas"]
    own = {"messages", "stream", "stream_options", "stream_interval"}
    labels = {"user", "priority", "request_id", "session_id"}
    between_servers = {"kv_transfer_params", "ec_transfer_params", "mm_payload"}

    assert schemas["ChatCompletionRequest"]["properties"].keys() - CHAT_FIELDS.keys() <= own | labels | between_servers


def test_a_streamed_tool_call_is_gathered(client):
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    tool = {"type": "function", "function": {"name": "judge", "parameters": schema, "strict": True}}
    asked = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "judge"}}}

    for reply in (call("Hi", max_tokens=80, temperature=0, **asked) for call in (client.chat, client.stream)):
        (call,) = (reply if hasattr(reply, "text") else reply.reply()).tool_calls
        assert (call.function.name, bool(call.id)) == ("judge", True)
        Verdict.model_validate_json(call.function.arguments)


def test_leaving_a_stream_stops_the_generation(client, chat_server):
    def page():
        return client.metrics(chat_server)[chat_server]

    before = page().generated_tokens
    for _ in client.stream("Hi", max_tokens=1500, ignore_eos=True):
        eventually(lambda: page().running == 1)
        break
    eventually(lambda: page().running == 0)

    assert page().generated_tokens - before < 200


def test_embeddings_tokens_health_and_versions(client, chat_server, embedding_server):
    floats = client.embed(["a river", "a lake"]).vectors
    assert len(floats[1]) == 384
    for packing, tolerance in (({}, 1e-5), ({"embed_dtype": "float16", "endianness": "big"}, 1e-3)):
        assert client.embed("a lake", encoding_format="base64", **packing).vector == pytest.approx(
            floats[1], abs=tolerance
        )

    assert client.detokenize(client.tokenize("Grüß Gott").tokens) == "Grüß Gott"
    assert (
        client.tokenize([{"role": "user", "content": "Hi"}]).count
        == client.chat("Hi", max_tokens=1).usage.prompt_tokens
    )
    assert "river" in client.detokenize(client.tokenize("river", model=EMBEDDING_MODEL).tokens, model=EMBEDDING_MODEL)
    assert [(card.id, card.servers) for card in client.models()] == [
        (CHAT_MODEL, [chat_server]),
        (EMBEDDING_MODEL, [embedding_server]),
    ]
    assert [(one.live, one.ready) for one in client.health().servers.values()] == [(True, True)] * 2
    assert [version[:4] for version in client.version().values()] == ["0.32"] * 2
    assert client.metrics()[embedding_server].prompt_tokens > 0
    assert [type(one).__name__ for one in client.many(["a", "long " * 999], kind="embed")] == [
        "EmbeddingReply",
        "PromptTooLong",
    ]


def test_overflow_an_unknown_model_a_bad_key_and_no_memory_are_told_apart(client, chat_server):
    for call in (client.chat, lambda *args, **fields: client.stream(*args, **fields).reply()):
        with pytest.raises(errors.PromptTooLong, match="2048"):
            call("word " * 2100)
        with pytest.raises(errors.InvalidParameters):
            call("x", guided_regex="(")
    with pytest.raises(errors.InvalidModel):
        client.chat("x", model="missing")
    with BlockingClient(chat_server, server_api_key="wrong") as stranger, pytest.raises(errors.Unauthorized):
        stranger.chat("x")
    with (
        BlockingClient(f"{chat_server}/starved", server_api_key=KEY) as starved,
        pytest.raises(errors.OutOfMemory, match="allocate"),
    ):
        starved.chat("word " * 200)


def write_adapter(folder):
    """Of rank 8 on one projection, with weights that are large enough to change the answer."""
    name = "base_model.model.model.layers.29.self_attn.o_proj.lora_{}.weight"
    size = 8 * 576 * 4
    tensors = {
        name.format(part): {"dtype": "F32", "shape": shape, "data_offsets": [at * size, (at + 1) * size]}
        for at, (part, shape) in enumerate((("A", [8, 576]), ("B", [576, 8])))
    }
    header = json.dumps(tensors).encode()
    weights = struct.pack("<7f", 3, -2, 1, 0, -3, 2, 1) * size
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + weights[: 2 * size])
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 64, "target_modules": ["o_proj"]}))


def test_an_adapter_is_loaded_used_and_unloaded(client, chat_server, tmp_path):
    write_adapter(tmp_path)
    assert client.load_adapter("odd", tmp_path) == [chat_server]
    assert [(card.id, card.parent) for card in client.adapters()] == [("odd", CHAT_MODEL)]
    assert client.chat("Hi", model="odd", **SHORT).text != client.chat("Hi", **SHORT).text

    client.unload_adapter("odd")
    with pytest.raises(errors.InvalidModel):
        client.chat("Hi", model="odd")


def test_a_job_streams(cell, chat_server):
    cell.start_worker(servers=chat_server, server_api_key=KEY)
    job = chat.delay("Hi", stream=True, guided_choice=["zebra plinth"])

    assert gather(job.stream(timeout=120)).text == job.get()["choices"][0]["message"]["content"] == "zebra plinth"


def test_a_replay_sends_the_sizes_that_it_is_asked_for(chat_server, tmp_path):
    flags = ["--rate", "9", "-n", "2", "--prompt-tokens", "60", "--output-tokens", "3", "-o", tmp_path / "run"]
    status, output = run(
        [*FOREBAY, "replay", *flags], env=variables(servers=chat_server, server_api_key=KEY), timeout=120
    )

    assert status == 0, output
    # The chat template is 30 tokens.
    assert [sample[4:6] for sample in json.loads((tmp_path / "run").read_text())["samples"]] == [[90, 3]] * 2


def test_the_search_example_finds_by_meaning(embedding_server, tmp_path):
    command = [sys.executable, ROOT / "examples" / "search.py", "Which birds eat rodents?"]
    status, output = run(command, cwd=tmp_path, env=variables(servers=embedding_server, server_api_key=KEY))

    assert (status, "Owls" in output.splitlines()[0]) == (0, True), output
