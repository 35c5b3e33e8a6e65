"""The `forebay` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import os
import signal
import sys
import traceback
from typing import Annotated

import typer

from forebay.cli.admin.batch import batch as batch_commands  # `batch` is the name of a subpackage here.
from forebay.cli.admin.controls import cancel, pause, resume
from forebay.cli.admin.dead import dead
from forebay.cli.admin.doctor import doctor
from forebay.cli.admin.jobs import jobs
from forebay.cli.admin.server import server
from forebay.cli.admin.status import status, why
from forebay.cli.admin.tenant import tenant
from forebay.cli.admin.usage import usage
from forebay.cli.batch.evaluate import evaluate
from forebay.cli.batch.extract import extract
from forebay.cli.batch.run import run
from forebay.cli.compare import compare
from forebay.cli.fleet import fleet
from forebay.cli.gateway import gateway
from forebay.cli.replay import replay
from forebay.cli.serve import serve
from forebay.cli.simulate import simulate
from forebay.cli.worker import worker
from forebay.errors import ForebayError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
_WORK = (run, extract, evaluate, serve, worker, gateway, simulate)
for command in (*_WORK, status, jobs, why, usage, doctor, cancel, pause, resume, replay, compare):
    app.command()(command)
app.add_typer(batch_commands, name="batch")
app.add_typer(server, name="server")
app.add_typer(dead, name="dead")
app.add_typer(tenant, name="tenant")
app.add_typer(fleet, name="fleet")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(version("forebay"))
        raise typer.Exit


@app.callback()
def _forebay(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """The job queue for self-hosted LLM inference.

    Exit codes: 0 done, 1 some rows, jobs or checks failed, 2 bad usage or input, 3 Redis or the server is unreachable.
    """


def main() -> None:
    try:
        app(prog_name="forebay")
    except ForebayError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
    except Exception:
        # Python's own status is 1, which a script would take for a run with some failed rows.
        traceback.print_exc()
        sys.exit(os.EX_SOFTWARE)
    finally:
        # Python would print a traceback for a Ctrl-C that came while it shuts down.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
