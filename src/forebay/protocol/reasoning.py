"""Keeping a reasoning model's thoughts apart from its answer, where the server has left them in the text."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

OPENING, CLOSING = "<think>", "</think>"
_OTHER_TAGS = (("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"), ("\u25c1think\u25b7", "\u25c1/think\u25b7"))
_BEFORE_A_WORD = tuple(" `\"'(*\u201c")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text")


def reasoning_of(message: Json) -> str:
    """Return a message's thoughts. Older releases of vLLM, and other servers, call the field `reasoning_content`."""
    thoughts = message.get("reasoning") or message.get("reasoning_content")
    return thoughts if isinstance(thoughts, str) else ""


def flattened(message: Json) -> Json:
    """Return the message with its `content` as one text, if it came as a list of parts."""
    if not isinstance(content := message.get("content"), list):
        return message
    texts = {"content": "", "reasoning": reasoning_of(message), "refusal": ""}
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        texts["reasoning" if kind in _THOUGHT_PARTS else "refusal" if kind == "refusal" else "content"] += _text_in(
            part
        )
    return message | {name: text for name, text in texts.items() if text or name == "content"}


def _text_in(part: Any) -> str:
    if isinstance(part, list):
        return "".join(map(_text_in, part))
    if isinstance(part, dict):
        return _text_in(next(filter(None, map(part.get, ("text", "thinking", "reasoning", "refusal"))), ""))
    return part if isinstance(part, str) else ""


def in_usual_tags(text: str) -> str:
    """Return a text that opens with another model's tag for thoughts with the usual tags in its place."""
    for opening, closing in _OTHER_TAGS:
        if text.lstrip().startswith(opening):
            return text.replace(opening, OPENING, 1).replace(closing, CLOSING, 1)
    return text


def split(text: str, *, may_start_inside: bool) -> tuple[str, str] | None:
    """Return the thoughts and the answer, or None if the text has no tags around thoughts.

    Some chat templates end the prompt with the opening tag, so the text may have only the closing one.
    """
    thoughts, closing, answer = text.partition(CLOSING)
    is_mentioned = thoughts.endswith(_BEFORE_A_WORD) and not answer.lstrip(" ").startswith(("\n", "{", "["))
    if thoughts.lstrip().startswith(OPENING) or (
        closing and may_start_inside and OPENING not in thoughts and not is_mentioned
    ):
        return thoughts.lstrip().removeprefix(OPENING).strip(), answer.lstrip()
    return None


class StreamSplitter:
    """Moves the thoughts of a streamed chat from `content` to `reasoning`, if the text opens with their tag."""

    def __init__(self) -> None:
        self._choices: dict[int, _ChoiceSplitter] = {}

    def apply(self, event: Json) -> None:
        """Change the event in place."""
        for choice in event["choices"]:
            index, delta = choice.get("index", 0), choice.get("delta")
            splitter = self._choices.get(index) or self._choices.setdefault(index, _ChoiceSplitter())
            if splitter.state == "answer" or not isinstance(delta, dict):
                continue
            if isinstance(text := delta.get("content") or "", str):
                thoughts, answer = splitter.feed(text, is_last=bool(choice.get("finish_reason")))
                if thoughts:
                    delta["reasoning"] = reasoning_of(delta) + thoughts
                if answer != text:
                    delta["content"] = answer


@dataclass(slots=True)
class _ChoiceSplitter:
    state: str = "start"
    held: str = ""
    """Text that is held back, since it may turn out to be the start of a tag."""

    def feed(self, text: str, *, is_last: bool) -> tuple[str, str]:
        text, self.held, thoughts = self.held + text, "", ""
        if self.state == "start":
            if not (bare := text.lstrip()).startswith(OPENING):
                if bare and OPENING.startswith(bare) and not is_last:
                    text, self.held = "", text
                elif bare:
                    self.state = "answer"
                return "", text
            self.state, text = "thoughts", bare.removeprefix(OPENING)
        if self.state == "thoughts":
            thoughts, closing, text = text.partition(CLOSING)
            if not closing:
                if not is_last and (at := thoughts.rfind("<")) >= 0 and CLOSING.startswith(thoughts[at:]):
                    thoughts, self.held = thoughts[:at], thoughts[at:]
                return thoughts, ""
        self.state = "answer" if (text := text.lstrip()) else "gap"
        return thoughts, text
