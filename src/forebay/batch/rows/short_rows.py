"""Which columns of a short row are fields of its request, and their values where the file has only text."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from forebay.batch.templates.column_types import value_of
from forebay.errors import InvalidParameters
from forebay.protocol.requests import Body
from forebay.tables.cells import as_json
from forebay.tables.records import find, plain_name

_OF_EVERY_ROUTE = {
    str: "model cache_salt chat_template truncation_side image image_url",
    int: "truncate_prompt_tokens",
    bool: "add_special_tokens add_generation_prompt continue_final_message",
    dict: "extra_body chat_template_kwargs mm_processor_kwargs media_io_kwargs",
    list: "images",
}
_OF_A_CHAT = {
    str: "system reasoning_effort guided_regex guided_grammar guided_whitespace_pattern",
    int: "max_tokens max_completion_tokens min_tokens n seed top_k top_logprobs prompt_logprobs thinking_token_budget "
    "routed_experts_prompt_start",
    float: "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty length_penalty",
    bool: "logprobs use_beam_search include_stop_str_in_output ignore_eos skip_special_tokens echo "
    "spaces_between_special_tokens parallel_tool_calls include_reasoning return_token_ids return_tokens_as_token_ids "
    "return_token_offsets return_prompt_text return_mm_kwargs watermarking",
    dict: "response_format structured_outputs guided_json guided_choice logit_bias tools documents vllm_xargs "
    "stop_token_ids allowed_token_ids logprob_token_ids bad_words repetition_detection",
    list: "stop tool_choice",
}
_OF_AN_EMBEDDING = {str: "encoding_format embed_dtype endianness", int: "dimensions", bool: "use_activation"}


def _by_name(*groups: Mapping[Any, str]) -> dict[str, type]:
    return {name: kind for group in groups for kind, names in group.items() for name in names.split()}


CHAT_FIELDS = _by_name(_OF_EVERY_ROUTE, _OF_A_CHAT)
"""How a text is read: as it is, as a number or a boolean, as JSON (dict), or as JSON if it is that (list).

Fields that only label a request, such as `user` and `priority`, are left out. Tables have columns of those names.
"""
_EMBEDDING_FIELDS = _by_name(_OF_EVERY_ROUTE, _OF_AN_EMBEDDING)


def request_fields(fields: Mapping[str, Any], *, embeds: bool, taken: Collection[str] = ()) -> Body:
    """Return the fields that the row sets, except those that a template has `taken`. Raises InvalidParameters."""
    kinds = _EMBEDDING_FIELDS if embeds else CHAT_FIELDS
    columns = _columns_of(tuple(fields), embeds, tuple(taken))
    return {
        name: _typed(name, kinds[name], fields[column]) for name, column in columns if fields[column] not in (None, "")
    }


@lru_cache(maxsize=64)
def _columns_of(columns: tuple[str, ...], embeds: bool, taken: tuple[str, ...]) -> list[tuple[str, str]]:
    wanted = (_EMBEDDING_FIELDS if embeds else CHAT_FIELDS).keys() - set(map(plain_name, taken))
    return [
        (name, column)
        for name in dict.fromkeys(map(plain_name, columns))
        if name in wanted and (column := find(dict.fromkeys(columns), name))
    ]


def _typed(name: str, kind: type, value: Any) -> Any:
    if isinstance(value, str) and kind is not str:
        value = _parsed(name, kind, value)
    elif kind is not str:
        value = as_json(value)
    # Pandas makes floats of a column of whole numbers with gaps.
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def _parsed(name: str, kind: type, text: str) -> Any:
    if kind is bool and (truth := value_of(text, "boolean")) is not None:
        return truth
    try:
        value = json.loads(text.replace(",", ".") if kind is float else text)
    except (ValueError, RecursionError):
        if kind is list:
            return text
        expected = {dict: "JSON", bool: "true or false"}.get(kind, "a number")
        raise InvalidParameters(f"{name!r} has to be {expected}. With --template no column is a setting") from None
    return text if kind is list and not (value and isinstance(value, list | dict)) else value
