"""Records the replies of real vLLM from which the simulator makes its own.

python -m tests.real.record_replies
"""

import json
import tempfile
from pathlib import Path

import httpx

from forebay.protocol.audio import silence
from forebay.simulator.recorded import RECORDING
from tests.real.conftest import CHAT_MODEL, KEY, vllm
from tests.support.gateway import as_sent, events_in

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
RESPONSE = {"model": CHAT_MODEL, "input": "Hello", "max_output_tokens": 2, "temperature": 0, "store": False}
MESSAGE = {"model": CHAT_MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "temperature": 0}
RESPONSE_TOOL = {
    "tools": [{"type": "function", "name": "weather", "parameters": CITY, "strict": True}],
    "tool_choice": {"type": "function", "name": "weather"},
    "input": "What is the weather in Oslo?",
    "max_output_tokens": 40,
}


def send(url, path, body, headers=None):
    """The reply's body, or a stream's events. A body with `file` goes as a form."""
    headers = {"authorization": f"Bearer {KEY}"} | (headers or {})
    reply = httpx.post(url + path, **as_sent(body), headers=headers, timeout=120, trust_env=False, verify=False)
    assert reply.status_code == 200, reply.text
    return events_in(reply) if body.get("stream") else reply.json()


def by_type(events):
    return {event["type"]: event for event in events}


def of_chat(url):
    return {
        "response": send(url, "/v1/responses", RESPONSE),
        "response_events": by_type(send(url, "/v1/responses", RESPONSE | {"stream": True})[2:-1]),
        "call_events": by_type(send(url, "/v1/responses", RESPONSE | RESPONSE_TOOL | {"stream": True})[2:-1]),
        "message": send(url, "/v1/messages", MESSAGE),
        "message_events": by_type(send(url, "/v1/messages", MESSAGE | {"stream": True})),
        "count_tokens": send(url, "/v1/messages/count_tokens", MESSAGE),
    }


def of_embedder(url):
    return {"cohere_embed": send(url, "/v2/embed", {"texts": ["a"], "embedding_types": ["float"]}) | {"embeddings": {}}}


def of_reranker(url):
    return {
        "rerank": send(url, "/v1/rerank", {"query": "a", "documents": ["b"]}),
        "score": send(url, "/score", {"queries": "a", "documents": ["b"]}),
        "classify": send(url, "/classify", {"input": "a"}),
        "pool": send(url, "/pooling", {"input": "a"}),
    }


def of_whisper(url):
    body = {"file": silence(1), "language": "en"}
    chunks = send(url, "/v1/audio/transcriptions", body | {"stream": True, "stream_include_usage": True})
    return {
        "transcribe": send(url, "/v1/audio/transcriptions", body),
        "translate": send(url, "/v1/audio/translations", body),
        "speech_chunks": {"text": chunks[0], "last": chunks[-2], "usage": chunks[-1]},
    }


RECORDERS = {"chat": of_chat, "embed": of_embedder, "rerank": of_reranker, "whisper": of_whisper}


def main():
    recording = {}
    for kind, record in RECORDERS.items():
        with tempfile.TemporaryDirectory() as folder, vllm(kind, Path(folder)) as server:
            recording |= record(server.url)
    RECORDING.write_text(json.dumps(recording, indent=1) + "\n")


if __name__ == "__main__":
    main()
