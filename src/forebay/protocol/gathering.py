"""Joining the chunks of a stream into the reply that the server would have sent whole."""

from typing import Any

from forebay.protocol.reasoning import StreamSplitter

Event = dict[str, Any]

_GROWING_TEXTS = frozenset(("content", "reasoning", "reasoning_content", "refusal", "text", "arguments"))


class _Text(list[str]):
    """The parts of a text, which are joined once at the end."""


class Gatherer:
    def __init__(self) -> None:
        self._head: Event = {}
        self._choices: dict[int, Event] = {}

    def add(self, event: Event) -> None:
        for name, value in event.items():
            if value is not None or name not in self._head:
                self._head[name] = value
        for choice in event.get("choices", ()):
            _merge(self._choices.setdefault(choice.get("index", 0), {}), choice)

    def reply(self) -> dict[str, Any]:
        choices = [_finished(self._choices[index]) for index in sorted(self._choices)]
        reply = self._head | {"choices": choices}
        if any("delta" in choice for choice in choices):
            reply["object"] = "chat.completion"
            for choice in choices:
                choice["message"] = {"role": "assistant", "content": None} | (choice.pop("delta", None) or {})
        return reply


class AnswerGatherer(Gatherer):
    """Also moves a model's reasoning out of the text of each chunk that it is given, changing the chunk in place."""

    def __init__(self) -> None:
        super().__init__()
        self._splitter = StreamSplitter()

    def add(self, event: Event) -> None:
        self._splitter.apply(event)
        super().add(event)


def _merge(into: dict[Any, Any], part: Event) -> None:
    """Merge a part of a chunk into the reply. It copies what it keeps, since the caller may still hold `part`."""
    for name, value in part.items():
        known = into.get(name)
        if name == "tool_calls" and isinstance(value, list):
            _merge_calls(_slot(into, name, _Calls), value)
        elif isinstance(value, str) and name in _GROWING_TEXTS:
            _slot(into, name, _Text).append(value)
        elif isinstance(value, dict):
            _merge(_slot(into, name, dict), value)
        elif isinstance(value, list):
            _slot(into, name, list).extend(value)
        elif value not in (None, "") or known is None:
            into[name] = value


class _Calls(dict[Any, Event]):
    """Tool calls by their index, since the chunks of several can alternate."""


def _merge_calls(calls: _Calls, parts: list[Any]) -> None:
    for part in parts:
        if isinstance(part, dict):
            index = part.get("index")
            if not isinstance(index, int):
                # Without an index, an id opens a call and a part with none goes on with the last.
                index = len(calls) if part.get("id") else max(len(calls) - 1, 0)
            _merge(calls.setdefault(index, {}), {name: value for name, value in part.items() if name != "index"})


def _slot(table: dict[Any, Any], name: str, kind: type) -> Any:
    if type(table.get(name)) is not kind:
        table[name] = kind()
    return table[name]


def _finished(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, _Calls):
        calls = [_finished(value[index]) for index in sorted(value)]
        for call in calls:
            if isinstance(call.get("function"), dict) and call["function"].get("arguments") is None:
                call["function"]["arguments"] = ""
        return calls
    return {name: _finished(item) for name, item in value.items()} if isinstance(value, dict) else value
