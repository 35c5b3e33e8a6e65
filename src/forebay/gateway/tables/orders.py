"""What the gateway tells its process for tables, and what it gets back."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

PROBLEM = "problem"
"""The field of a request's line that has the code and the message for a row of which no request could be made."""


class Recipe(BaseModel):
    """How the rows of a table become requests. The fields mean what the flags of `forebay run` do."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True)

    template: str | None = Field(
        default=None, max_length=20_000, description="The prompt, such as: Sum up: {{ review }}"
    )
    system: str | None = Field(default=None, max_length=20_000)
    answer_schema: str | None = Field(
        default=None, alias="schema", max_length=20_000, description="A JSON Schema, or fields: a,b:number."
    )
    model: str | None = Field(default=None, min_length=1, max_length=256)
    max_tokens: int | None = Field(default=None, ge=1, le=10**7)
    temperature: float | None = Field(default=None, ge=0)
    has_types: bool = Field(
        default=True, description="If false, a text such as 5 counts as a number, as it does in CSV."
    )


class Reading(BaseModel):
    """What is known of a table's file."""

    encoding: str | None = Field(default=None, max_length=40, description="If it is not UTF-8, such as windows-1252.")
    sheet: str | None = Field(default=None, max_length=256)
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$', description="It is one character, and no quote.")
    header_line: int | None = Field(default=None, ge=1, le=10**6)
    quotes: bool | None = None
    short_rows: bool = False
    id_column: str | None = Field(default=None, min_length=1, max_length=256)


class StoredInput(BaseModel):
    id: str
    size: int
    charset: str | None = None
    filename: str = ""
    recipe: Recipe | None = None


class ShownRequest(BaseModel):
    id: str
    prompt: str


class Preview(BaseModel):
    columns: list[str]
    cells: list[list[str]]
    """Those of the first rows, cut short."""
    are_requests: bool = False
    """Whether the rows are whole requests, which need no template."""
    problem: str | None = None
    """Why no batch can be made so far, as when a template is needed or names a column that is not there."""
    requests: list[ShownRequest] = []
    failures: list[str] = []
    """The first few of the rows that would fail."""
    rows: int = 0
    failing_rows: int = 0
    prompt_tokens: int = 0
    """An estimate, at four bytes a token."""
    longest_prompt_tokens: int = 0
    longest_column: str | None = None
    """The column with the longest cell."""
    rows_with_gaps: int = 0
    """The rows that would run with an empty cell in their prompt."""
    most_output_tokens: int | None = None
    cost: float | None = None
    """At most this, or with no limit on the answers that of the prompts alone. It is None without a price."""
    is_whole: bool = True
    """If this is false the file is long, and the figures are of its first `rows` rows."""


class Converted(BaseModel):
    size: int
    endpoint: str
    has_types: bool


def as_order(step: str, **parts: Any) -> dict[str, Any]:
    return {"step": step} | {
        name: part.model_dump() if isinstance(part, BaseModel) else part for name, part in parts.items()
    }
