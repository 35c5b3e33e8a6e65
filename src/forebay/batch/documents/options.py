"""All that a command says about how documents are to be read."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from forebay.documents.merging import without_rules
from forebay.documents.prompts import OTHER
from forebay.errors import ConfigurationError
from forebay.schemas.checking import Schema


@dataclass(frozen=True)
class ExtractOptions:
    schemas: list[Schema]
    prompt: str | None
    fields: dict[str, Any]
    """The fields to add to the body of each request."""
    max_pixels: int
    attempts: int
    keeps_pages: bool
    volume: Path | None
    """The folder whose files the workers can read by path."""
    server_folder: Path | None
    turns_pages: bool = True

    def __post_init__(self) -> None:
        names = [schema.name for schema in self.schemas]
        for name in names if len(names) > 1 else ():
            if names.count(name) > 1 or name == OTHER:
                raise ConfigurationError(f"The type {name!r} is taken. Name each schema, as in --schema NAME=SCHEMA.")
        if self.server_folder and not self.server_folder.is_absolute():
            raise ConfigurationError(
                f"--server-folder is a path from the root of the server, and {self.server_folder} is not"
            )

    @property
    def digest(self) -> str:
        """Return a digest of what is asked. It leaves out limits and merge rules, which may be changed for a retry."""
        return self._digest_with([without_rules(schema.json) for schema in self.schemas])

    @property
    def format_1_digest(self) -> str:
        return self._digest_with([schema.first_json or schema.json for schema in self.schemas])

    def _digest_with(self, shapes: list[Any]) -> str:
        schemas = sorted((schema.name, ascii(shape)) for schema, shape in zip(self.schemas, shapes, strict=True))
        asked = schemas, self.prompt, self.fields.get("model"), self.keeps_pages
        return hashlib.sha256(ascii(asked).encode()).hexdigest()

    @cached_property
    def order(self) -> dict[str, Any]:
        """Return the part of the job that is the same for every document."""
        return {
            "types": [{"name": schema.name, "json_schema": schema.json} for schema in self.schemas],
            "prompt": self.prompt,
            "fields": self.fields,
            "max_pixels": self.max_pixels,
            "attempts": self.attempts,
            "keeps_pages": self.keeps_pages,
            "turns_pages": self.turns_pages,
        }
