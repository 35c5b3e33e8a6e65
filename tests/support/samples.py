"""A request for each route, and the tokens in its reply, read without Forebay's own table."""

import math

from forebay.protocol.audio import silence
from tests.support.gateway import ask

RECORDING = silence(1.9)
REQUESTS = {
    "/v1/chat/completions": ask("Name a river.", max_tokens=4, temperature=0),
    "/v1/completions": {"prompt": "A river", "max_tokens": 4, "temperature": 0},
    "/v1/responses": {"input": "Name a river.", "max_output_tokens": 4, "temperature": 0},
    "/v1/messages": ask("Name a river.", max_tokens=4, temperature=0),
    "/v1/embeddings": {"input": ["a river", "a hill"]},
    "/v1/rerank": {"query": "long river", "documents": ["a steep hill", "the long river Nile"]},
    "/score": {"text_1": "long river", "text_2": ["a steep hill", "the long river Nile"]},
    "/classify": {"input": ["a river", "a hill"]},
    "/pooling": {"input": ["a river", "a hill"]},
    "/v2/embed": {"texts": ["a river", "a hill"], "embedding_types": ["float"]},
    "/v1/audio/transcriptions": {"file": RECORDING, "language": "en"},
    "/v1/audio/translations": {"file": RECORDING, "language": "en"},
}
STREAMED = ("/v1/responses", "/v1/messages", "/v1/audio/transcriptions", "/v1/audio/translations")


def tokens_in(reply):
    """The input and output tokens that a reply comes to, by the rules of the manual."""
    usage = reply.get("usage") or reply["meta"]["billed_units"]
    if "seconds" in usage:
        return 100 * usage["seconds"], math.ceil(len(reply["text"].encode()) / 4)
    read = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(usage.get(name) or 0 for name in read), usage.get("completion_tokens") or usage.get("output_tokens") or 0


def tokens_in_stream(events):
    return tokens_in(next(each for event in events[::-1] if (each := event.get("response", event)).get("usage")))


def total(counts):
    return tuple(map(sum, zip(*counts, strict=True)))


def shape_of(value):
    """The fields of a reply and their types, by the first item of each list."""
    if isinstance(value, dict):
        return {name: shape_of(each) for name, each in value.items()}
    return [shape_of(each) for each in value[:1]] if isinstance(value, list) else type(value).__name__
