"""The routes that need no engine: the tokenizer's, and those that change adapters."""

from typing import Any

from forebay.simulator import requests
from forebay.simulator.engine import CHARACTERS_A_TOKEN
from forebay.simulator.options import Options
from forebay.simulator.requests import ErrorReply


def tokenize(body: dict[str, Any], options: Options) -> dict[str, Any]:
    """A token is four bytes of the text, so that `detokenize` can give it back."""
    requests.check_model(body, options)
    text = body.get("prompt") or "".join(requests.text_of(part.get("content")) for part in body.get("messages", ()))
    data = text.encode(errors="replace")
    steps = range(0, len(data), CHARACTERS_A_TOKEN)
    tokens = [int.from_bytes(b"\1" + data[at : at + CHARACTERS_A_TOKEN]) for at in steps]
    return {"count": len(tokens), "max_model_len": options.max_model_len, "tokens": tokens, "token_strs": None}


def detokenize(body: dict[str, Any], options: Options) -> dict[str, Any]:
    requests.check_model(body, options)
    data = b"".join(token.to_bytes((token.bit_length() + 7) // 8)[1:] for token in body["tokens"])
    return {"prompt": data.decode(errors="replace")}


def with_adapter(body: dict[str, Any], options: Options) -> tuple[str, ...]:
    name = body["lora_name"]
    if name in options.adapters and not body.get("load_inplace"):
        raise ErrorReply(400, f"The lora adapter '{name}' has already been loaded.", "InvalidUserInput")
    return tuple(dict.fromkeys((*options.adapters, name)))


def without_adapter(body: dict[str, Any], options: Options) -> tuple[str, ...]:
    name = body["lora_name"]
    if name not in options.adapters:
        raise ErrorReply(404, f"The lora adapter '{name}' cannot be found.", "NotFoundError")
    return tuple(other for other in options.adapters if other != name)
