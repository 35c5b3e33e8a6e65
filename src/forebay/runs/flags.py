"""The flags of `forebay run`, which are the keywords of `forebay.run` too, and what they make of a row."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation, ValidationError
from pydantic.dataclasses import dataclass

from forebay.batch.rows.options import RowOptions
from forebay.batch.templates.template import Template
from forebay.errors import ConfigurationError, InvalidParameters
from forebay.files.text import text_or_file
from forebay.protocol.routes import CHAT, EMBED
from forebay.runs.wording import flag_of
from forebay.schemas.loading import schema_of
from forebay.strict_json import finite
from forebay.tables.records import Layout, plain_name
from forebay.tables.results import EARLIER_ERROR, ERROR, FACTS, ID, INPUT, NAMED_AS

Format = Literal["jsonl", "json", "csv", "tsv", "xlsx", "parquet", "text"]

_SAMPLING = ("max_tokens", "temperature", "top_p", "seed", "stop", "n")
_OF_A_ROW = ("messages", "prompt", "input", "file", "system", "images", "stream")
_TAKEN_NAMES = {ID, ERROR, EARLIER_ERROR, INPUT, NAMED_AS, *FACTS, "reasoning", "tool_calls", "row", "self"}
_TAKEN_NAMES |= {"id", "line", "response", "row_digest", "request_digest", "saved_by", "cut_off_at", "replaces_earlier"}
_NAME = re.compile(r"[^\W\d]\w{0,63}")


@dataclass(config=ConfigDict(allow_inf_nan=False))
class RunFlags:
    concurrency: Annotated[int, Field(ge=1)]
    local_model: bool
    template: SkipValidation[str | os.PathLike[str] | Callable[[dict[str, Any]], Any] | None]
    system: SkipValidation[str | os.PathLike[str] | None]
    schema: Any
    attempts: Annotated[int, Field(ge=1, le=10)]
    embed: bool
    truncate: bool
    cache: bool
    max_tokens: Annotated[int, Field(ge=1)] | None
    temperature: Annotated[float, Field(ge=0)] | None
    top_p: Annotated[float, Field(ge=0, le=1)] | None
    seed: int | None
    stop: list[str] | None
    n: Annotated[int, Field(ge=1)] | None
    set: dict[str, Any] | None
    image: list[str] | None
    max_pixels: Annotated[int, Field(ge=10_000, le=50_000_000)]
    where: SkipValidation[str | Callable[[dict[str, Any]], Any] | None]
    as_: str | None
    limit: Annotated[int, Field(ge=1)] | None
    ordered: bool
    keep_columns: bool
    retry_failed: bool
    keep_going: bool
    name: str | None
    tenant: str | None
    lane: str | None
    deadline: str | None
    detach: bool
    id_column: str | None
    format: Format | None
    encoding: str | None
    sheet: str | None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None
    header_line: Annotated[int, Field(ge=1, le=10**9)] | None
    quotes: bool | None
    short_rows: bool

    @classmethod
    def of(cls, given: dict[str, Any]) -> "RunFlags":
        """Check and return the flags among a function's arguments."""
        try:
            flags = cls(**{name: given[name] for name in cls.__dataclass_fields__})
        except ValidationError as error:
            first = error.errors()[0]
            raise ConfigurationError(f"Bad value for {flag_of(str(first['loc'][0]))}: {first['msg']}") from None
        for name, kinds in (("template", (str, os.PathLike)), ("system", (str, os.PathLike)), ("where", (str,))):
            value, takes_a_function = given[name], name != "system"
            if not (value is None or isinstance(value, kinds) or (takes_a_function and callable(value))):
                what = "a text" + " or a function of a row" * takes_a_function
                raise ConfigurationError(f"{flag_of(name)} is {what}, and no {type(value).__name__}")
        if flags.as_ is not None and (not _NAME.fullmatch(flags.as_) or plain_name(flags.as_) in _TAKEN_NAMES):
            raise ConfigurationError(
                f"--as takes a word that names no other column of a result, which {flags.as_!r} is not"
            )
        return flags

    @property
    def function(self) -> Callable[[dict[str, Any]], Any] | None:
        return self.template if callable(self.template) else None

    @property
    def is_for_a_table(self) -> bool:
        """Whether it has a flag that makes no sense for recordings."""
        for_text = (self.template, self.system, self.schema, self.embed, self.max_tokens, self.stop, self.n)
        return any((*for_text, self.id_column, self.image, self.format))

    def row_options(self, model: str | None, **more: Any) -> RowOptions:
        sampling, fields = self._request_fields()
        if self.embed and (sampling or self.system or self.schema is not None):
            raise ConfigurationError("--embed takes no --system, --schema or sampling flag")
        if self.truncate and not self.embed:
            raise ConfigurationError("--truncate is for --embed")
        text = None if self.template is None or callable(self.template) else os.fspath(self.template)
        return RowOptions(
            model,
            None if text is None else Template.of_prompt(text, needs_a_column=not self.image),
            text_or_file(os.fspath(self.system), "--system") if self.system else None,
            sampling,
            None if self.schema is None else schema_of(self.schema),
            self.embed,
            self.id_column,
            self.attempts,
            self.truncate,
            fields=fields,
            images=tuple(self.image or ()),
            max_pixels=self.max_pixels,
            has_function=self.function is not None,
            **more,
        )

    def layout(self, options: RowOptions, condition: Template | None) -> Layout:
        """Return what is known of the input beforehand."""
        is_tsv, has_function = self.format == "tsv", options.has_function or callable(self.where)
        return Layout(
            tuple(dict.fromkeys([*options.required, *(condition.required if condition else ())])),
            (*options.optional, *(condition.optional if condition else ())),
            "csv" if is_tsv else self.format,
            self.encoding,
            self.delimiter or ("\t" if is_tsv else None),
            self.header_line,
            self.quotes,
            self.sheet,
            self.short_rows,
            options.reads_all or bool(condition and condition.reads_all),
            takes_any=has_function,
        )

    def _request_fields(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the sampling fields, and the others that --set gives."""
        given = {name: getattr(self, name) for name in _SAMPLING} | {"stop": self.stop or None}
        fields = _nested((self.set or {}).items())
        for name in fields:
            if name in _OF_A_ROW:
                raise ConfigurationError(f"--set cannot give {name!r}, which a run makes from each row and its flags")
            if given.get(name) is not None or (name == "response_format" and self.schema is not None):
                raise ConfigurationError(
                    f"--set gives {name!r}, and so does {flag_of(name if name in given else 'schema')}"
                )
        try:
            (EMBED if self.embed else CHAT).request.body_from("text", json.loads(json.dumps(fields, allow_nan=False)))
        except (InvalidParameters, TypeError, ValueError) as error:
            raise ConfigurationError(f"--set: {error}") from None
        given |= {name: fields.pop(name) for name in _SAMPLING if name in fields}
        # One sample is what a server gives anyway, and a resume need not tell the two apart.
        return {name: value for name, value in given.items() if value is not None and (name, value) != ("n", 1)}, fields


def fields_given(settings: Sequence[str]) -> dict[str, Any]:
    """Return the values of each `--set FIELD=JSON`."""
    fields = {}
    for name, equals, text in (each.partition("=") for each in settings):
        if not (equals and name.strip()):
            raise ConfigurationError(f"--set takes FIELD=JSON, as in --set top_k=20, and {name[:80]!r} is not that")
        try:
            fields[name.strip()] = json.loads(text, parse_float=finite, parse_constant=finite)
        except (ValueError, RecursionError):
            raise ConfigurationError(
                f"--set {name}: {text[:80]!r} is not JSON. Write true and false in lower case, "
                f"""and a text in double quotes that the shell leaves alone: --set '{name}="text"'"""
            ) from None
    return fields


def _nested(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the fields, with one such as `a.b` inside the object `a`."""
    fields: dict[str, Any] = {}
    for name, value in sorted(pairs, key=lambda pair: pair[0].count(".")):
        *outer, last = name.split(".")
        inside = fields
        for part in outer:
            if not isinstance(inside.get(part, {}), dict):
                raise ConfigurationError(f"--set {name}: {part!r} is set to something that is no object")
            inside[part] = inside = dict(inside.get(part, {}))
        inside[last] = value
    return fields
