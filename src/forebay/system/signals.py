"""How a process that is still starting ends at a signal."""

import os
import signal


def exit_at_sigterm() -> None:
    """Have SIGTERM end this process at once with status 0. It is for the time in which there is nothing to clean up."""
    # Python drops a SystemExit that is raised while a finalizer runs, and the process would then go on for good.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
