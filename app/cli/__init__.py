"""The command line. Data goes to stdout; progress and errors go to stderr."""

import os
import sys

import typer

from simledger.cli import auditing, demo, reading, running, studying, viewing
from simledger.cli.terminal import printable
from simledger.engine.access import Access
from simledger.engine.models.endpoint import error_in_words
from simledger.events.errors import SimledgerError
from simledger.replay.sitting import place_of

app = typer.Typer(
    help="Record, replay, query and audit societies of LLM agents. Start with `simledger demo`.",
    epilog="Exit codes: 0 done, 1 a check or the scenario failed, 2 bad input, "
    "3 stopped and can resume.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can print local variables, and so a key
)
for command in (
    demo.demo,
    running.run,
    running.resume,
    running.fork,
    studying.sweep,
    studying.results,
    auditing.replay,
    auditing.verify,
    auditing.why,
    auditing.diff,
    reading.sql,
    reading.state,
    reading.ls,
    reading.show,
    reading.pack,
    reading.scenarios,
    viewing.figures,
    viewing.report,
    viewing.view,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="simledger")
    except SimledgerError as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(
            printable(f"{error.filename or 'A file'} cannot be used: {error.strerror}."),
            file=sys.stderr,
        )
        sys.exit(2)
    except Exception as error:
        if not (place := place_of(error)):
            raise  # a bug of ours
        what = error_in_words(error, Access())
        print(printable(f"The scenario's code failed{place}. {what}"), file=sys.stderr)
        sys.exit(1)
