"""Runs one program, and ends it when whoever started this guard is gone, even by SIGKILL.

The first line of standard input says what to run, and the second what to give it. The starter then keeps that pipe
open, and the kernel closes it at the starter's death. A further line ends the program too. SIGTERM is passed on to the
program. This file is run by its path, and imports only the standard library.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def _die_with_guard() -> None:
    """Have Linux kill the program with the guard, for the case that the guard is killed along with the starter."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    # A buffer could take in the line that ends the program along with the one before it.
    lines = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    order = json.loads(lines.readline())
    program = subprocess.Popen(
        order["command"], stdin=subprocess.PIPE, pass_fds=order["locks"], process_group=0, preexec_fn=_die_with_guard
    )

    def end() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(program.pid, signal.SIGKILL)

    def end_with_starter() -> None:
        lines.read(1)
        if terms["grace_seconds"]:
            program.terminate()
            time.sleep(terms["grace_seconds"])
        end()

    signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    if not (terms := json.loads(lines.readline() or "{}")):
        end()
        return
    threading.Thread(target=end_with_starter, daemon=True).start()
    program.communicate(terms["input"].encode())
    end()
    sys.exit(program.returncode if program.returncode >= 0 else 128 - program.returncode)


if __name__ == "__main__":
    main()
