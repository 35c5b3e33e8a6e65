"""From the paths, patterns, folders and URLs that a run is given to the files that are its input."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import PurePath, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from forebay.errors import InputError
from forebay.files.folder import Folder, Wanted, is_hidden
from forebay.files.remote import filesystem_of, is_on_the_web, is_url, local_path, shown, store_errors

logger = logging.getLogger(__name__)

_KINDS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("jsonl", "ndjson"), "jsonl"),
    **{suffix: suffix for suffix in ("csv", "tsv", "xlsx", "json", "txt")},
}
_SIDECARS = ("json", "txt")
"""Beside tables of another kind, files of these kinds are notes such as `dataset_info.json`."""
_PATTERN = re.compile(r"[*?\[]")
_OF_AN_OUTPUT = re.compile(r"(\.journal(/[^/]*)?)?(\.earlier)?")
_OF_A_CALL = re.compile(r"\.answers(-\d+)?\.\w+$")
"""This is how `forebay.run` names the results of a call with no output."""
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class Shard(NamedTuple):
    location: str
    name: str
    """Its path from the folder that all the shards have in common. It is empty for an input of one named file."""
    partition: dict[str, str | None]
    """The columns that its folders stand for, as `language=en/` does."""


def find_shards(given: Sequence[str], output: str | None) -> list[Shard]:
    """Return the files in the order given, with those of a pattern or a folder in the order of their numbers."""
    found: dict[str, tuple[str, dict[str, str | None]]] = {}
    is_named = True
    for each in given:
        listed = _listed(each, output)
        is_named &= listed is None
        if listed is None and _is_of_the_output(each, output):
            raise InputError(f"The output is the input, {shown(each)}. Choose another.")
        for location, below in [(each, "")] if listed is None else listed:
            found.setdefault(_identity_of(location), (location, _partition_in(below)))
    if is_named and len(found) == 1:
        return [Shard(given[0], "", {})]
    paths = [shown(each) if is_url(each) else os.path.abspath(local_path(each)) for each, _ in found.values()]  # noqa: PTH100
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    common = sum(len(names[0]) + 1 for names in takewhile(lambda names: len(set(names)) == 1, levels))
    return [
        Shard(location, path[common:], partition)
        for (location, partition), path in zip(found.values(), paths, strict=True)
    ]


def is_folder(location: str) -> bool:
    if not is_url(location):
        return os.path.isdir(local_path(location))  # noqa: PTH112 - Path.is_dir raises at a name that is too long
    if is_on_the_web(location) or _PATTERN.search(location):
        return False
    filesystem, path = filesystem_of(location)
    with store_errors("read", location):
        return bool(filesystem.info(path)["type"] == "directory")


def _listed(location: str, output: str | None) -> list[tuple[str, str]] | None:
    """Return each file of a folder or a pattern with its path below that, or None if it names one file."""
    if is_folder(location):
        files = _in_folder(location, output)
    elif _PATTERN.search(location) and not (is_on_the_web(location) or os.path.lexists(local_path(location))):
        files = [each for each in _matches(location) if not _is_of_the_output(each[0], output)]
        if not files:
            raise InputError(f"No file matches {shown(location)}")
    else:
        return None
    inputs = [file for file in files if not _OF_A_CALL.search(file[1])]
    if inputs and inputs != files and "answers" not in location.rpartition("/")[2]:
        logger.warning(
            "Left out of %s as earlier results: %d named *.answers.*.", shown(location), len(files) - len(inputs)
        )
        files = inputs
    return sorted(files, key=lambda file: [int(x) if at % 2 else x for at, x in enumerate(re.split(r"(\d+)", file[1]))])


def _matches(pattern: str) -> Iterator[tuple[str, str]]:
    if is_url(pattern):
        filesystem, path = filesystem_of(pattern)
        with store_errors("read", pattern):
            found = filesystem.glob(path, detail=True)
        names = [name for name, facts in found.items() if facts["type"] == "file" and facts["size"] != 0]
    else:
        pattern = path = str(local_path(pattern))
        every = glob.iglob(path, recursive=True)  # noqa: PTH207 - Path.glob takes no whole path
        names = [name for name in every if not os.path.isdir(name) and not _is_empty(name)]  # noqa: PTH112
    start, root = (_PATTERN.split(each)[0].rfind("/") + 1 for each in (path, pattern))
    for name in names:
        if not any(map(is_hidden, name[start:].split("/"))):
            yield pattern[:root] + name[start:], name[start:]


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and not os.path.getsize(path)  # noqa: PTH113, PTH202


def _in_folder(location: str, output: str | None) -> list[tuple[str, str]]:
    folder = Folder.at(location, output, lambda path: Wanted.YES if _kind_of(path) else Wanted.NO)
    by_kind: dict[str | None, list[tuple[str, str]]] = {}
    for file in folder.files:
        # Spark and Delta keep their own notes under such names.
        is_note = any(part.startswith("_") and "=" not in part for part in file.name.split("/"))
        is_empty = file.stamp is not None and not file.stamp[0]
        if not (is_note or is_empty or _is_of_the_output(folder.location_of(file.name), output)):
            by_kind.setdefault(_kind_of(PurePosixPath(file.name)), []).append(
                (folder.location_of(file.name), file.name)
            )
    kinds = sorted(map(str, by_kind.keys() - _SIDECARS or by_kind.keys() - {"txt"} or by_kind))
    if not kinds:
        raise InputError(
            f"{shown(location)} is a folder with no table and no recording."
            + (folder.others_in_words and f" It has: {folder.others_in_words}.")
            + " For documents use `forebay extract`."
        )
    if len(kinds) > 1:
        raise InputError(
            f"{shown(location)} has tables of several kinds: {', '.join(kinds)}. "
            f"Name those that are meant, as in '{shown(location).rstrip('/')}/**/*.{kinds[0]}'."
        )
    others = [f".{kind} ({len(files):,})" for kind, files in by_kind.items() if kind != kinds[0]]
    if left_out := ", ".join(filter(None, [*others, folder.others_in_words])):
        logger.warning("The input is the .%s files of %s. Left out: %s.", kinds[0], shown(location), left_out)
    return by_kind[kinds[0]]


def _kind_of(path: PurePath) -> str | None:
    return _KINDS.get(PurePosixPath(path.name.lower().removesuffix(".gz")).suffix[1:])


def _identity_of(location: str) -> str:
    return location if is_url(location) else os.path.realpath(local_path(location))


def _is_of_the_output(location: str, output: str | None) -> bool:
    """Return whether the file is the output, or one of those that are kept beside it."""
    if output is None or location == "-":
        return False
    with suppress(OSError, ValueError):
        if local_path(location).samefile(local_path(output)):
            return True
    whole, ours = _identity_of(location), _identity_of(output)
    return whole.startswith(ours) and bool(_OF_AN_OUTPUT.fullmatch(whole, len(ours)))


def _partition_in(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {unquote(name): None if value == _NO_VALUE else unquote(value) for name, value in pairs}
