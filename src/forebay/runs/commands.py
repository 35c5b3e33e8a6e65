"""Remembers the command of a batch that has failed rows, so that `forebay batch retry` can run it again.

It is kept in the user's own data folder. A command can name code to run, so none is ever taken from Redis.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from forebay.queue.batches.records import KEPT_SECONDS
from forebay.settings.loading import CONFIG_VARIABLE, default_data_folder

_VARIABLES = (CONFIG_VARIABLE, "FOREBAY_MODEL")


def remember_command(batch_id: str, *, has_failed_rows: bool) -> None:
    """Keep or drop the running command. If that fails, `--retry-failed` still works."""
    path = _path_of(batch_id)
    with suppress(OSError):
        path.unlink(missing_ok=True)
        if has_failed_rows and "-" not in sys.argv:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
            # A retry has few rows, and whoever asks for it expects the output.
            arguments = [each for each in sys.argv[1:] if each != "--detach"]
            command = {"folder": os.fspath(Path.cwd()), "arguments": arguments, "variables": variables}
            path.write_text(json.dumps(command))
            for old in path.parent.iterdir():
                if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                    old.unlink()


def run_command_again(batch_id: str, redis_url: str) -> None:
    """Become the batch's command with `--retry-failed`. It returns only if this user has no such command here."""
    with suppress(OSError, ValueError, LookupError):
        command = json.loads(_path_of(batch_id).read_text())
        os.chdir(command["folder"])
        subcommand, *rest = command["arguments"]
        arguments = [sys.executable, "-P", "-m", "forebay", subcommand, "--retry-failed", *rest]
        os.execve(sys.executable, arguments, {**os.environ, **command["variables"], "FOREBAY_REDIS_URL": redis_url})


def _path_of(batch_id: str) -> Path:
    return default_data_folder() / "commands" / f"{Path(batch_id).name}.json"
