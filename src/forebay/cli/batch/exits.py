"""The exit statuses of a command whose batch has stopped before its end."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def exit_statuses() -> Iterator[None]:
    from forebay.runs.interrupts import INTERRUPTED
    from forebay.runs.runner import Cancelled, Detached

    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    except Cancelled:
        raise typer.Exit(1) from None
    except Detached as detached:
        print(detached.batch_id)
        raise typer.Exit from None
