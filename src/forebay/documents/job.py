"""What the job for one document holds. Queued jobs are stored data, so a new field needs a default."""

from typing import Any, NamedTuple

from pydantic import BaseModel, Field

TASK = "forebay.extract"
LARGEST_FILE = 256 * 2**20
MOST_PAGES = 1000


class Unreadable(Exception):
    """The document cannot be read, now or later."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message


class Wanted(NamedTuple):
    """Which page a decoder is to draw, and how."""

    page: int
    """The page's number, counted from 0."""
    max_pixels: int
    turn: int | None = None
    """The rotation in degrees anticlockwise, or None for the one that seems to set it upright."""
    offset: int | None = None
    """Where in a TIFF file the page is. Without it, the decoder has to go through all pages."""


class DocumentType(BaseModel):
    name: str
    json_schema: dict[str, Any]


class ExtractJob(BaseModel):
    path: str | None = None
    """The file's path below `documents.volume`, quoted as in a URL."""
    size: int | None = None
    """The size of the file at that path, by which a worker tells that its volume is the same one."""
    content: str | None = Field(default=None, repr=False)
    """The file in base64, if there is no path."""
    server_url: str | None = None
    """Where the server finds the same file."""
    types: list[DocumentType] = Field(min_length=1)
    prompt: str | None = None
    fields: dict[str, Any] = {}
    """The fields to add to the body of each request."""
    max_pixels: int = Field(ge=1)
    attempts: int = Field(ge=1)
    keeps_pages: bool = False
    turns_pages: bool = True
    complaint: str | None = None
    """Why the answer to an earlier job was no good."""


def too_large(size: int) -> Unreadable:
    return Unreadable("too_large", f"it has {size / 2**20:,.0f} MiB, and the limit is {LARGEST_FILE // 2**20} MiB")
