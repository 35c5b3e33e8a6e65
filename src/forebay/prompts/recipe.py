"""All that a command says about how a row becomes a request."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from forebay.prompts.templates import Template
from forebay.schemas.checking import Schema

ID_COLUMNS = ("custom_id", "id")


@dataclass(frozen=True)
class Recipe:
    model: str | None = None
    template: Template | None = None
    system: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """For requests that do not set them themselves."""
    schema: Schema | None = None
    embeds: bool = False
    id_column: str | None = None

    @property
    def required(self) -> tuple[str, ...]:
        return (*(self.template.required if self.template else ["prompt"]), *filter(None, [self.id_column]))

    @property
    def optional(self) -> tuple[str, ...]:
        return (*(self.template.optional if self.template else ()), *(() if self.id_column else ID_COLUMNS))

    @cached_property
    def fingerprint(self) -> str:
        """Answers to another recipe are not to be mixed in. A higher `max_tokens` may be what a failed row needs."""
        parts = {
            "template": self.template and self.template.text,
            "system": self.system,
            "sampling": sorted((name, value) for name, value in self.sampling.items() if name != "max_tokens"),
            "schema": self.schema and self.schema.constraint,
            "embeds": self.embeds,
            "id_column": self.id_column,
        }
        return repr(self.model) + "".join(f" {name}={value!r}" for name, value in parts.items() if value)
