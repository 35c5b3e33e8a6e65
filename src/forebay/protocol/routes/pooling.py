"""The routes of a model that reads and does not write, other than embeddings: rerank, score, classify and pooling."""

import math
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from pydantic import Field

from forebay import errors
from forebay.humanize import counted
from forebay.protocol.prompts import as_dict, as_list, as_text, content_parts
from forebay.protocol.replies import Open, Reply, one_or_all, typed
from forebay.protocol.requests import Body, EmbeddingRequest, Request
from forebay.protocol.routes.base import Json, Route, TokenCounts, count_at

PAIRS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))
"""The names under which `/score` takes the two sides of its pairs."""
_COHERE_INPUTS = ("texts", "images", "inputs")

Scored = str | dict[str, Any] | list[str | dict[str, Any]]


class RerankRequest(Request):
    """The body of `/v1/rerank`."""

    content_field = "query"

    query: str | dict[str, Any]
    documents: Scored = Field(min_length=1)
    top_n: int | None = None


class ScoreRequest(Request):
    """The body of `/score`. It also takes its two sides under vLLM's other names for them."""

    content_field = "queries"

    queries: Scored | None = None
    documents: Scored | None = None

    @classmethod
    def _in_own_terms(cls, body: Body) -> Body:
        if not any(body.get(first) and body.get(second) for first, second in PAIRS):
            raise errors.InvalidParameters("Bad request field 'documents': give both 'queries' and 'documents'")
        return body


class PoolingRequest(EmbeddingRequest):
    """The body of `/classify` and of `/pooling`."""


class CohereEmbedRequest(Request):
    """The body of `/v2/embed`, which has one of `texts`, `images` and `inputs`."""

    content_field = "texts"
    _own_fields = ("images",)

    texts: list[str] | None = None
    images: list[str] | None = None
    inputs: list[dict[str, Any]] | None = None

    @classmethod
    def _content_from(cls, content: Any) -> Any:
        return as_list(content)

    @classmethod
    def _in_own_terms(cls, body: Body) -> Body:
        if sum(bool(body.get(name)) for name in _COHERE_INPUTS) != 1:
            raise errors.InvalidParameters("Bad request field 'texts': give just one of 'texts', 'images' and 'inputs'")
        return body


class Ranked(Open):
    index: int
    """The document's place in the request."""
    relevance_score: float


class RerankReply(Reply):
    results: list[Ranked]
    """The most relevant comes first."""

    @property
    def answer(self) -> Any:
        return [{"index": each.index, "relevance_score": each.relevance_score} for each in self.results]


class ScoreReply(Reply):
    data: list[dict[str, Any]]

    @property
    def scores(self) -> list[float]:
        return [item["score"] for item in self.data]

    @property
    def answer(self) -> Any:
        return one_or_all(self.scores)


class ClassifyReply(Reply):
    data: list[dict[str, Any]]

    @property
    def labels(self) -> list[str]:
        """The likeliest class of each input: its name, or its number if the model names none."""
        return list(map(_label_of, self.data))

    @property
    def answer(self) -> Any:
        return one_or_all(self.labels)


class PoolingReply(Reply):
    data: list[dict[str, Any]]

    @property
    def answer(self) -> Any:
        return one_or_all([item["data"] for item in self.data])


class CohereEmbedReply(Reply):
    embeddings: dict[str, Any]

    @property
    def answer(self) -> Any:
        return self.embeddings


@dataclass(frozen=True, eq=False)
class PoolingRoute(Route):
    """A route whose reply has one item for each input."""

    item_field: str = field(kw_only=True)
    """The field of an item that holds its numbers."""

    def recognizes(self, reply: Json) -> bool:
        return super().recognizes(reply) and self.item_field in as_dict(next(iter(reply[self.answer_field]), None))

    def usage(self, reply: Any) -> TokenCounts:
        # Some servers give only the total, all of which was read.
        usage = as_dict(reply).get("usage")
        return TokenCounts(count_at(usage, "prompt_tokens") or count_at(usage, "total_tokens"), 0, 0, 0)

    def check_shape(self, request: Body, reply: Json) -> None:
        """Raise unless each input has finite numbers. It also puts the reply's items in order."""
        reply[self.answer_field] = self._checked(self._items(reply, "results"), self.count_inputs(request), reply)

    def answers(self, reply: Json) -> list[Json]:
        return [{"content": typed(self.reply, reply).answer}]

    def _checked(self, items: list[Json], asked: int, reply: Json) -> list[Json]:
        if len(items) != asked:
            message = f"The reply has {counted(len(items), 'result')}, where the request asks for {asked:,}"
            raise errors.InvalidOutput(message, 200, reply)
        for number, item in enumerate(items, 1):
            value = item.get(self.item_field)
            if not (_is_finite(value) or (self.item_field == "data" and _is_packed(value))):
                message = f"The {self.item_field!r} of result {number} is missing, or is NaN, null or infinite"
                raise errors.InvalidOutput(message, 200, reply)
        return items

    def _parse_constant(self, constant: str) -> None:
        """Read NaN and the infinities as null, since no number may stand in for a score."""


class ScoreRoute(PoolingRoute):
    is_aborted_by_id = True

    @property
    def inputs_field(self) -> str:
        return "documents"

    def as_chat(self, body: Body) -> Body:
        sides = dict.fromkeys(name for pair in (("query",), *PAIRS) for name in pair)
        return {"input": [each for name in sides for each in as_list(body.get(name))]}

    def count_inputs(self, body: Body) -> int:
        return max(1, *(len(as_list(body.get(name))) for pair in PAIRS for name in pair))

    def repeated_characters(self, body: Body) -> int:
        """A single query is read with each document, and so is an instruction."""
        sides = (as_list(body.get(name)) for name in dict.fromkeys(("query", *(first for first, _ in PAIRS))))
        parts = content_parts({"input": [side[0] for side in sides if len(side) == 1]}, "input")
        query, pairs = sum(len(part) for part in parts if isinstance(part, str)), self.count_inputs(body)
        return query * (pairs - 1) + len(as_text(body.get("instruction") or "")) * pairs


class RerankRoute(ScoreRoute):
    def check_shape(self, request: Body, reply: Json) -> None:
        documents, most = self.count_inputs(request), count_at(request, "top_n")
        items = self._checked(self._items(reply, "results"), min(most or documents, documents), reply)
        places = [item.get("index") for item in items]
        if not all(isinstance(item[self.item_field], int | float) for item in items):
            raise errors.UnexpectedFormat("The reply has a score that is no number", 200, reply)
        if not all(isinstance(place, int) and 0 <= place < documents for place in places):
            raise errors.InvalidOutput("The reply's results are not each for one of the documents", 200, reply)

    def usable(self, request: Body, reply: Json) -> Json:
        self.check_shape(request, reply)
        return reply | {"results": sorted(reply["results"], key=lambda result: -result[self.item_field])}


class CohereEmbedRoute(Route):
    def as_chat(self, body: Body) -> Body:
        images = [{"content": [{"image_url": url}]} for url in as_list(body.get("images"))]
        return {"input": [*as_list(body.get("texts")), *as_list(body.get("inputs")), *images]}

    def count_inputs(self, body: Body) -> int:
        return max(1, *(len(as_list(body.get(name))) for name in _COHERE_INPUTS))

    def usage(self, reply: Any) -> TokenCounts:
        counts = (count_at(reply, "meta", "billed_units", name) for name in ("input_tokens", "image_tokens"))
        return TokenCounts(sum(counts), 0, 0, 0)

    def check_shape(self, request: Body, reply: Json) -> None:
        kinds = [vectors for vectors in reply["embeddings"].values() if vectors is not None]
        asked = self.count_inputs(request)
        is_whole = all(isinstance(vectors, list) and len(vectors) == asked for vectors in kinds)
        if not (kinds and is_whole and all(_is_packed(each) or _is_finite(each) for each in chain(*kinds))):
            raise errors.InvalidVector("The reply lacks a finite vector for one of the inputs", 200, reply)

    def answers(self, reply: Json) -> list[Json]:
        return [{"content": reply["embeddings"]}]

    def _parse_constant(self, constant: str) -> None:
        """Read NaN and the infinities as null, since no number may stand in for a part of a vector."""


def _label_of(item: Json) -> str:
    probs = as_list(item["probs"])
    return str(item.get("label") or max(range(len(probs)), key=probs.__getitem__))


def _is_packed(value: Any) -> bool:
    """Return whether the value is a vector in base64, which only its caller can decode."""
    return isinstance(value, str) and bool(value)


def _is_finite(value: Any) -> bool:
    """Return whether the value is a finite number, a list of them, or a list of such lists."""
    rows = value if isinstance(value, list) and value and isinstance(value[0], list) else [as_list(value)]
    try:
        return all(row and math.isfinite(sum(row)) for row in rows)
    except (TypeError, OverflowError):
        return False
