"""All that a command says about how a row becomes a request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from forebay.batch.templates.template import Template, has_placeholders
from forebay.schemas.checking import Schema

ID_COLUMNS = ("custom_id", "id")


@dataclass(frozen=True)
class RowOptions:
    model: str | None = None
    template: Template | None = None
    system: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """Sampling fields for the requests that do not set them themselves."""
    schema: Schema | None = None
    embeds: bool = False
    id_column: str | None = None
    attempts: int = 3
    """How often to ask for an answer that has to be JSON."""
    truncates: bool = False
    """Whether the server is to cut a text that is too long to embed. Like `max_tokens`, it may change at a resume."""
    recording: Callable[[str], Path | str] | None = None
    """Gives the recording that a row names, if each row is one to transcribe."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Other fields for the requests of any route that do not set them themselves."""
    images: tuple[str, ...] = ()
    """The columns that hold pictures."""
    max_pixels: int = 0
    has_function: bool = False
    """Whether each record comes with the request that a function has made of it."""
    has_ids: bool = True
    """Whether a column named `id` or `custom_id` has the rows' ids. In a DataFrame it is only data, and may repeat."""

    @cached_property
    def system_template(self) -> Template | None:
        return Template(self.system, "--system") if self.system and has_placeholders(self.system) else None

    @cached_property
    def templates(self) -> list[Template]:
        return [template for template in (self.template, self.system_template) if template]

    @property
    def required(self) -> tuple[str, ...]:
        names = [name for template in self.templates for name in template.required]
        return tuple(dict.fromkeys([*self.plain_columns, *names]))

    @property
    def plain_columns(self) -> tuple[str, ...]:
        """The required columns that are not a template's."""
        if self.recording:
            return ("file",)
        return (*["prompt"] * self.takes_short_rows, *self.images, *filter(None, [self.id_column]))

    @property
    def optional(self) -> tuple[str, ...]:
        names = [name for template in self.templates for name in template.optional]
        return (*names, *(() if self.id_column else self.id_columns))

    @property
    def id_columns(self) -> tuple[str, ...]:
        return (self.id_column,) if self.id_column else ID_COLUMNS * (self.has_ids and self.id_column is None)

    @property
    def takes_short_rows(self) -> bool:
        """Whether a row's own columns are its prompt and the fields of its request."""
        return not (self.template or self.has_function)

    @property
    def reads_all(self) -> bool:
        """Whether a request may draw on columns that are neither required nor optional."""
        return self.takes_short_rows or any(template.reads_all for template in self.templates)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of these options, so that answers to other ones are not mixed in. `max_tokens` is left out."""
        parts = {
            "template": self.template and self.template.text,
            # Format 1 sent the braces of a template as they were.
            "system template" if self.system_template else "system": self.system,
            "sampling": sorted((name, value) for name, value in self.sampling.items() if name != "max_tokens"),
            "schema": self.schema and Schema("", self.schema.first_json or self.schema.json).constraint,
            "embeds": self.embeds,
            "id_column": self.id_column,
            "fields": sorted(self.fields.items()),
            "images": self.images and (self.images, self.max_pixels),
        }
        return repr(self.model) + "".join(f" {name}={value!r}" for name, value in parts.items() if value)
