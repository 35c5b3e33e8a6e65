"""Reads the pictures that the cells of --image hold or name. It is always this process that reads, and no worker."""

import base64
import binascii
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forebay.documents import file_types
from forebay.documents.job import LARGEST_FILE, Unreadable, too_large
from forebay.files.remote import filesystem_of, is_on_the_web, is_url, local_path, shown, store_errors
from forebay.tables.cells import Typed
from forebay.tables.records import Record, value_of
from forebay.tables.results import readable

MOST_PICTURES = 64
"""The most pictures or pages of one row."""
_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://", "hf://")
"""A cell may be a stranger's, and other schemes would let it open a connection to any host."""
_LONGEST_PATH = 4096


class Picture(NamedTuple):
    name: str
    mark: str
    """What stands for it in a request until it is decoded. It changes with its content, and is a web address's own."""
    content: bytes | None


def pictures_in(record: Record, columns: Sequence[str], max_pixels: int) -> list[Picture]:
    """Return the row's pictures in the order of the columns. Raises Unreadable, also if it has none."""
    cells = list(_cells(record, columns))
    if not cells:
        raise Unreadable(
            "no_image", f"{' and '.join(map(repr, columns))} {'has' if len(columns) == 1 else 'have'} no picture"
        )
    if len(cells) > MOST_PICTURES:
        raise Unreadable("too_large", f"it has more than {MOST_PICTURES} pictures")
    pictures, size = [], 0
    for column, cell in cells:
        if isinstance(cell, str) and is_on_the_web(cell):
            pictures.append(Picture(column, cell, None))
            continue
        name = f"{shown(cell)[:200]!r} in {column!r}" if isinstance(cell, str) else f"the picture in {column!r}"
        try:
            content = cell if isinstance(cell, bytes) else _read(cell, record.folder)
            if (size := size + len(content)) > LARGEST_FILE:
                raise too_large(size)
        except Unreadable as problem:
            raise Unreadable(problem.code, f"{name}: {problem.message}") from None
        pictures.append(Picture(name, f"data:,{hashlib.sha256(content).hexdigest()}-{max_pixels}", content))
    return pictures


def stamps_of(record: Record, columns: Sequence[str]) -> bytes:
    """Return the sizes and times of the local files that the row names, by which a changed one is noticed."""
    stamps = []
    with suppress(Unreadable):
        for _, cell in _cells(record, columns):
            for path in _local_paths(cell, record.folder) if isinstance(cell, str) else ():
                with suppress(OSError):
                    stamps.append(((status := path.stat()).st_size, status.st_mtime_ns))
    return repr(stamps).encode()


def _cells(record: Record, columns: Sequence[str]) -> Iterator[tuple[str, str | bytes]]:
    """Yield each picture's column, with its content or else its location."""
    fields = readable(record.fields)
    for column in columns:
        cell = value_of(fields, column)
        if isinstance(cell, str) and cell.startswith('["'):
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        for each in cell if isinstance(cell, list) else [cell]:
            if found := _content_or_location(each, column):
                yield column, found


def _content_or_location(cell: Any, column: str) -> str | bytes | None:
    if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"}:
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, Typed) and isinstance(cell.value, bytes):
        return cell.value
    if not (cell is None or isinstance(cell, str)):
        raise Unreadable("invalid_request", f"{column!r} has to be a path, a URL, bytes or a dataset's image")
    if not cell:
        return None
    encoded = cell.partition(",")[2] if cell.startswith("data:") else cell.strip()
    with suppress(binascii.Error, ValueError):
        start = base64.b64decode(encoded[:32])
        if cell.startswith("data:") or file_types.is_image(start) or start.startswith(b"%PDF-"):
            return base64.b64decode(encoded)
    # Bytes that happen to be UTF-8 have been read as text.
    return cell.encode(errors="replace") if "\n" in cell.strip() or len(cell) > _LONGEST_PATH else cell.strip()


def _local_paths(location: str, folder: str) -> list[Path]:
    """Return the files here that a cell may mean. A relative path starts at its table, or in the working folder."""
    if is_url(location) or "\0" in location:
        return []
    starts = [Path(folder), Path()] if folder and not is_url(folder) else [Path()]
    paths = (start / local_path(each) for each in (location, location.replace("\\", "/")) for start in starts)
    return list({os.path.realpath(path): path for path in paths if os.path.exists(path)}.values())  # noqa: PTH110


def _read(location: str, folder: str) -> bytes:
    if is_url(location):
        if not location.startswith(_STORES) or "::" in location:
            raise Unreadable("unreadable", f"a picture's URL starts with http://, https://, {', '.join(_STORES)}")
        return _read_stored(location)
    if is_url(folder) and not local_path(location).is_absolute():
        return _read_stored(f"{folder}/{location.removeprefix('./')}")
    paths = _local_paths(location, folder)
    if len(paths) != 1:
        places = "beside the table and in the working folder"
        raise Unreadable("unreadable", f"there are two such files, {places}" if paths else "there is no such file")
    try:
        if not stat.S_ISREG((status := paths[0].stat()).st_mode):
            raise Unreadable("unreadable", "it is no regular file")
        if status.st_size > LARGEST_FILE:
            raise too_large(status.st_size)
        return paths[0].read_bytes()
    except OSError as error:
        raise Unreadable("unreadable", f"it cannot be read: {error.strerror}") from None


def _read_stored(url: str) -> bytes:
    """Read a picture from a store. If the store itself fails the run stops, since every row would."""
    filesystem, path = filesystem_of(url)
    with store_errors("read", url):
        try:
            if (facts := filesystem.info(path))["type"] != "file":
                raise IsADirectoryError
            if facts["size"] <= LARGEST_FILE:
                return bytes(filesystem.cat_file(path))
            problem = too_large(facts["size"])
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            problem = Unreadable(
                "unreadable", "it may not be read" if isinstance(error, PermissionError) else "there is no such file"
            )
    raise problem
