"""Forebay with one safeguard taken out, to show that the checks can fail."""

import shutil
from pathlib import Path

import forebay

MUTATIONS = {
    "fence": ("finishing", "return tokens[lease.id] == lease.token", "return true"),
    "return": ("workers", "      put_back_after_run(leases[i], 0)\n", ""),
}
"""The script, a part of it, and what replaces that."""


def mutated(name: str, script: str, source: str) -> str:
    target, part, replacement = MUTATIONS[name]
    if script != target:
        return source
    if source.count(part) != 1:
        raise SystemExit(f"The mutation {name!r} no longer fits {script}.lua")
    return source.replace(part, replacement)


def copy_without(name: str, folder: Path) -> None:
    """With `folder` on PYTHONPATH, the copy is imported in place of the real package."""
    package = shutil.copytree(Path(forebay.__file__).parent, folder / "forebay")
    script = MUTATIONS[name][0]
    (path,) = package.rglob(f"{script}.lua")
    path.write_text(mutated(name, script, path.read_text()))
