"""The routes that are a chat in other words. Their requests are measured, and their answers judged, as a chat's are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from forebay import errors
from forebay.protocol.reasoning import reasoning_of
from forebay.protocol.replies import Generated, ToolCall, typed
from forebay.protocol.requests import SALT, Body
from forebay.protocol.routes.base import LARGEST_SIZE, Json, Route

SHARED_FIELDS = ("model", SALT, "tools", "chat_template_kwargs", "structured_outputs")
"""The fields that bear on a prompt or a constraint, and have the same names as in a chat."""


def chat_message(texts: list[str], thoughts: list[str], calls: list[tuple[Any, Any, Any]]) -> Json:
    """Return an answer as a chat's message. A call is its id, its tool's name, and its arguments in JSON."""
    message: Json = {"role": "assistant", "content": "".join(texts), "reasoning": "".join(thoughts) or None}
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    return message | ({"tool_calls": tool_calls} if calls else {})


def texts_in(parts: Any, kind: str, name: str = "text") -> list[str]:
    """Return the texts of the parts of one type. It raises UnexpectedFormat if they are no parts with texts."""
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise errors.UnexpectedFormat("The reply has content that is no list of parts", 200)
    texts = [part.get(name) for part in parts if part.get("type") == kind]
    if not all(isinstance(text, str) for text in texts):
        raise errors.UnexpectedFormat("The reply has a part whose text is no text", 200)
    return texts


class LikeChatReply(Generated):
    """Gives a reply the `text`, `reasoning` and `tool_calls` that a chat's has."""

    def _message(self) -> Json:
        raise NotImplementedError

    @property
    def text(self) -> str:
        text: str = self._message()["content"]
        return text

    @property
    def reasoning(self) -> str:
        return reasoning_of(self._message())

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [typed(ToolCall, call) for call in self._message().get("tool_calls", ())]

    @property
    def answer(self) -> Any:
        return self.text


@dataclass(frozen=True, eq=False)
class LikeChatRoute(Route, ABC):
    chat: Route = field(kw_only=True)

    generates = True
    _limit_field: ClassVar[str]

    @property
    def takes_messages(self) -> bool:
        return True

    def count_answers(self, body: Body) -> int:
        return 1

    def count_sequences(self, body: Body) -> int:
        return 1

    def max_tokens(self, body: Body) -> int | None:
        return limit if isinstance(limit := body.get(self._limit_field), int) else None

    def max_output(self, body: Body) -> int:
        return min(limit, LARGEST_SIZE) if (limit := self.max_tokens(body) or 0) > 0 else LARGEST_SIZE

    def check_shape(self, request: Body, reply: Json) -> None:
        with _about(reply):
            self._message_of(reply)

    def check_not_empty(self, request: Body, reply: Json) -> None:
        if not self._has_other_output(reply):
            self._judged(self.chat.check_not_empty, request, reply)

    def usable(self, request: Body, reply: Json) -> Json:
        if self._has_other_output(reply):
            return reply
        (plain,), (given,) = self.chat.answers(self._judged(self.chat.usable, request, reply)), self.answers(reply)
        if plain["content"] == given["content"]:
            return reply
        return self._with_text(reply, plain["content"], reasoning_of(plain).removeprefix(reasoning_of(given)))

    def answers(self, reply: Json) -> list[Json]:
        return [self._message_of(reply)]

    @abstractmethod
    def _message_of(self, reply: Json) -> Json:
        """Return the reply's answer as a chat's message, or raise UnexpectedFormat."""

    @abstractmethod
    def _with_text(self, reply: Json, text: str, thoughts: str) -> Json:
        """Return the reply with this as all its text, and with the thoughts that were taken out of it."""

    def _has_other_output(self, reply: Json) -> bool:
        """Return whether the answer is something that a chat has no word for."""
        return False

    def _judged(self, check: Callable[[Body, Json], Any], request: Body, reply: Json) -> Any:
        with _about(reply):
            choice = {"message": self._message_of(reply), "finish_reason": self.finish_reasons(reply)[0]}
            usage = {"completion_tokens": self.usage(reply).output_tokens}
            return check(self.as_chat(request), {"choices": [choice], "usage": usage})


@contextmanager
def _about(reply: Json) -> Iterator[None]:
    """Give an error the reply as it came, in place of the chat that was made of it."""
    try:
        yield
    except errors.ResponseError as error:
        raise type(error)(error.message, 200, reply) from None
