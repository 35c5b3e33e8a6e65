"""From a record to a request."""

import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forebay.batch.items import Request
from forebay.batch.openai_line import BadLine, check_id_is_new, route_of_line
from forebay.batch.plan.twins import digest_of
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.pictures import Picture, pictures_in
from forebay.batch.rows.short_rows import request_fields
from forebay.batch.templates.cells import picture_in
from forebay.batch.templates.column_types import NO_TYPES, ColumnType
from forebay.batch.templates.template import Template, TemplateFailed
from forebay.documents.job import Unreadable
from forebay.errors import InvalidParameters
from forebay.files.scratch import scratch_table
from forebay.messages.parse import check_values
from forebay.protocol.requests import Body, with_extra_body
from forebay.protocol.routes import CHAT, EMBED, TRANSCRIBE, Route
from forebay.protocol.structured import without_constraints
from forebay.tables.records import Record, find, plain_name, value_of
from forebay.tables.results import EARLIER_ERROR, ERROR, FAILED_EARLIER, earlier_error, is_results, readable

_LIMITS = ("max_tokens", "max_output_tokens", "truncate_prompt_tokens")


@dataclass(slots=True)
class Row:
    line: int
    place: str
    custom_id: str
    digest: str
    route: Route = CHAT
    body: Body | None = None
    problem: tuple[str, str] | None = None
    """The code and the message of the error, if the row cannot be sent."""
    request_digest: str | None = None
    """A digest of its request, without the limits that flags have put in. An answer is found again by it."""
    position: int = 0
    pictures: Sequence[Picture] = ()
    """The pictures that have yet to be decoded. The body has their marks in their place."""

    @property
    def label(self) -> list[Any]:
        """All of it but its request, as JSON values."""
        return [self.line, self.place, self.custom_id, self.digest, self.request_digest]

    @classmethod
    def of_label(cls, label: list[Any], request: Request | None = None) -> "Row":
        line, place, custom_id, digest, request_digest = label
        route, body = request or (CHAT, None)
        return cls(line, place, custom_id, digest, route, body, None, request_digest)


def read_rows(
    records: Iterable[Record],
    options: RowOptions,
    types: Mapping[str, ColumnType] = NO_TYPES,
    done: Container[int] = (),
) -> Iterator[Row]:
    """Yield a row for each record that is not done. Of those that share an id, the first runs and the others fail."""
    with scratch_table() as ids:
        for position, record in enumerate(records):
            row = _named(record, options)
            row.position = position
            try:
                check_id_is_new(ids, row.custom_id, row.place)
            except BadLine as duplicate:
                advice = ". With --id-column '' each row is named by its file and its line" * record.is_of_a_shard
                row.problem = row.problem or (duplicate.code, f"{row.place}: {duplicate}{advice}")
            if row.line not in done:
                yield row if row.problem else _with_request(row, record, options, types)


def _digest_of(record: Record, options: RowOptions) -> str:
    return hashlib.sha256(record.content + ascii((record.default_id, options.fingerprint)).encode()).hexdigest()[:12]


def _named(record: Record, options: RowOptions) -> Row:
    row = Row(record.line, record.place, record.default_id, _digest_of(record, options))
    for column in options.id_columns:
        value = value_of(readable(record.fields), column)
        if isinstance(value, bool | list | dict):
            row.problem = "invalid_request", f"{row.place}: {column!r} has to be text or a number"
            break
        if value is not None and str(value).strip():
            row.custom_id = str(value)
            break
    if record.problem:
        row.problem = record.code, f"{row.place}: {record.problem}"
    return row


def _with_request(row: Row, record: Record, options: RowOptions, types: Mapping[str, ColumnType]) -> Row:
    fields = record.fields
    try:
        line = record.request or (fields if options.takes_short_rows else {})
        body: Any = value_of(line, "body")
        # A short row may have a column of its own that is called "body".
        is_batch_line = isinstance(body, dict) or (body is not None and find(line, "prompt") is None)
        if is_batch_line:
            row.route = route_of_line(value_of(line, "method"), value_of(line, "url"), body)
        else:
            row.route, body = _short_request(fields, options, types)
        if options.images:
            row.pictures = pictures_in(record, options.images, options.max_pixels)
            body = _with_pictures(row.route, body, [picture.mark for picture in row.pictures])
        check_values(body)
        own = with_extra_body(body)
        body = row.route.request.body_from(_with_defaults(row.route, own, options))
        if options.system and row.route.takes_messages and not _has_system_message(row.route.as_chat(body)):
            template = options.system_template
            body = row.route.request.body_from(
                body, {"system": _rendered(template, fields, types) if template else options.system}
            )
        limits = [name for name in _LIMITS if own.get(name) in (None, "")]
        row.body, row.request_digest = body, digest_of(Request(row.route, body), limits).hex()
    except BadLine as problem:
        row.problem = problem.code if problem.field == "url" else "invalid_request", f"{row.place}: {problem}"
    except TemplateFailed as problem:
        row.problem = "template_failed", f"{row.place}: {problem}"
    except InvalidParameters as problem:
        row.problem = "invalid_request", f"{row.place}: {problem}"
    except Unreadable as problem:
        row.problem = problem.code, f"{row.place}: {problem.message}"
    return row


def _with_pictures(route: Route, body: Body, urls: list[str]) -> Body:
    if not (route.embeds and (text := body.get("input") or body.get("messages"))):
        return route.request.body_from(body, {"images": urls})
    # A model that embeds pictures takes them in messages.
    return {name: value for name, value in body.items() if name != "input"} | CHAT.request.body_from(
        text, {"images": urls}
    )


def _short_request(fields: dict[str, Any], options: RowOptions, types: Mapping[str, ColumnType]) -> tuple[Route, Body]:
    if options.recording:
        return TRANSCRIBE, {"file": options.recording(fields["file"])}
    prompt = _rendered(options.template, fields, types) if options.template else _prompt(fields)
    if isinstance(prompt, str) and not prompt.strip():
        raise InvalidParameters("the prompt is empty")
    # With a template the columns are only data: `model` may be a car's, and `temperature` the weather's.
    taken = [name for template in options.templates for name in (*template.required, *template.optional)]
    own = {} if options.template else request_fields(fields, embeds=options.embeds, taken=[*taken, *options.images])
    if options.embeds:
        return EMBED, {"input" if isinstance(prompt, str) else "messages": prompt} | own
    return CHAT, CHAT.request.body_from(prompt, own)


def _rendered(template: Template, fields: dict[str, Any], types: Mapping[str, ColumnType]) -> str:
    columns = readable(fields)
    if missing := template.missing_from(columns):
        raise InvalidParameters(f"has no {missing[0]!r}")
    if (
        (columns.get(ERROR) or columns.get(EARLIER_ERROR))
        and is_results(fields)
        and _lacks_an_answer(template, columns)
    ):
        raise InvalidParameters(f"{FAILED_EARLIER} {earlier_error(columns)}")
    return template.render(fields, types)


def _lacks_an_answer(template: Template, columns: dict[str, Any]) -> bool:
    """Return whether the template takes for granted what a row that failed in an earlier step does not have."""
    if not {ERROR, EARLIER_ERROR}.isdisjoint(map(plain_name, (*template.required, *template.optional))):
        return False
    # A column such as `answer.score` is listed after `answer`, which may be the input's own.
    read = (names[-1] for names in template.columns_read(columns).values())
    return template.reads_all or any(columns[name] in (None, "") for name in read)


def _prompt(fields: dict[str, Any]) -> Any:
    prompt = value_of(fields, "prompt")
    if prompt is None:
        prompt = value_of(fields, "messages")
        if isinstance(prompt, str) and prompt.lstrip().startswith("["):
            try:
                prompt = json.loads(prompt)
            except (ValueError, RecursionError):
                raise InvalidParameters("'messages' has to be a list of messages, in JSON") from None
    if prompt is None:
        raise InvalidParameters(
            "has neither 'prompt' nor 'body'" if find(fields, "prompt") is None else "'prompt' is null"
        )
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(isinstance(m, dict) for m in prompt)):
        raise InvalidParameters("'prompt' has to be text or a list of messages")
    if isinstance(prompt, str) and (picture := picture_in(prompt)):
        raise InvalidParameters(
            f"'prompt' holds {picture}, which the model would get as text. Pass --image COLUMN to send a picture, "
            "and `forebay extract` reads a folder of them"
        )
    return prompt


def _with_defaults(route: Route, body: Body, options: RowOptions) -> Body:
    """Return the body with the flags' values filled in. What a row sets itself wins."""
    defaults: Body = {"model": options.model} if options.model else {}
    if route.generates:
        defaults |= options.sampling
        if body.get("max_completion_tokens"):
            defaults.pop("max_tokens", None)
        if options.schema:
            body = without_constraints(body) | {"response_format": options.schema.response_format}
    elif route.takes_audio:
        # A reply does not say that its transcript was cut off, so no limit is put in.
        defaults |= {name: value for name, value in options.sampling.items() if name != "max_tokens"}
    elif options.truncates:
        defaults["truncate_prompt_tokens"] = -1
    defaults |= options.fields
    for name, value in options.fields.items():
        if name.endswith("_kwargs") and isinstance(value, dict) and isinstance(body.get(name), dict):
            body = body | {name: value | body[name]}
    return body | {name: value for name, value in defaults.items() if body.get(name) in (None, "")}


def _has_system_message(body: Body) -> bool:
    return any(message.get("role") in ("system", "developer") for message in body["messages"])
