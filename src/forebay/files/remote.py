"""Files at a URL, which fsspec reads and writes. A location is a text that is either such a URL or a local path."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from forebay.errors import ForebayError, InputError
from forebay.system.extras import require_extra

BLOCK_BYTES = 8 * 2**20

_URL = re.compile(r"[A-Za-z][\w+.-]+(::.*?)?://")
_LOCAL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_WEB = ("http://", "https://")


def is_url(location: str) -> bool:
    return bool(_URL.match(location)) and not _LOCAL.match(location)


def is_on_the_web(location: str) -> bool:
    """Return whether it is an HTTP address, which is always one file, and may have a query."""
    return location.lower().startswith(_WEB)


def local_path(location: str) -> Path:
    if found := _LOCAL.match(location):
        return Path(unquote(location[found.end() :]))
    try:
        return Path(location).expanduser() if location.startswith("~/") else Path(location)
    except RuntimeError:
        return Path(location)


def shown(location: str) -> str:
    """Return a location for a message or a record, without the password or signature that it may hold."""
    if not is_url(location):
        return location
    return "::".join(map(_without_secrets, re.split(r"::(?=[A-Za-z][\w+.-]+(?:::|://))", location)))


def _without_secrets(url: str) -> str:
    if is_on_the_web(url):
        return re.sub(r"(?<=://)[^/]*@", "", url.partition("?")[0], count=1)
    # In some stores a name with no password says where the file is, as Azure's container does.
    return re.sub(r"(?<=://)[^/:]*:[^/]*@", "", url)


def filesystem_of(url: str) -> tuple[Any, str]:
    """Return the URL's file system, and its path there."""
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        require_extra("s3", ("s3fs",), f"{shown(url)} is in S3, which needs s3fs.")
    with store_errors("open", url):
        # A listing that an earlier call has seen may be out of date.
        filesystem, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return filesystem, path


def download(url: str, file: IO[bytes]) -> None:
    filesystem, path = filesystem_of(url)
    # A web server may not serve ranges, so it is read as one stream.
    block = 0 if is_on_the_web(url) else BLOCK_BYTES
    with store_errors("read", url), filesystem.open(path, "rb", block_size=block) as stored:
        shutil.copyfileobj(stored, file, BLOCK_BYTES)


@contextmanager
def store_errors(verb: str, url: str) -> Iterator[None]:
    """Turn whatever a store raises into an InputError. Each kind of store has errors of its own."""
    try:
        yield
    except ForebayError:
        raise
    except FileNotFoundError:
        raise InputError(f"Cannot {verb} {shown(url)}: there is no such file or bucket") from None
    except Exception as error:
        reason = str(getattr(error, "message", None) or error or type(error).__name__).replace(url, shown(url))
        raise InputError(f"Cannot {verb} {shown(url)}: {reason.strip()[:300]}") from None
