"""All that a command says about how a row becomes a request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from forebay.batch.rows.templates import Template, has_placeholders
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
    audio_path: Callable[[str], Path] | None = None
    """Says where a recording is, if each row is the name of one to transcribe."""

    @cached_property
    def system_template(self) -> Template | None:
        return Template(self.system, "--system") if self.system and has_placeholders(self.system) else None

    @cached_property
    def templates(self) -> list[Template]:
        return [template for template in (self.template, self.system_template) if template]

    @property
    def required(self) -> tuple[str, ...]:
        if self.audio_path:
            return ("file",)
        names = [name for template in self.templates for name in template.required]
        return tuple(dict.fromkeys([*([] if self.template else ["prompt"]), *names, *filter(None, [self.id_column])]))

    @property
    def optional(self) -> tuple[str, ...]:
        names = [name for template in self.templates for name in template.optional]
        return (*names, *(() if self.id_column else ID_COLUMNS))

    @property
    def reads_all(self) -> bool:
        """Whether a request may draw on columns that are neither required nor optional."""
        return not self.template or any(template.reads_all for template in self.templates)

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
        }
        return repr(self.model) + "".join(f" {name}={value!r}" for name, value in parts.items() if value)
