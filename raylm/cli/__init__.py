"""The command line. Start with `commands.py`. `flags.py` reads settings that are written as flags,
`watch.py` is `raylm status --watch`, and `speaking.py` is `raylm generate` for a model of speech.

The exit status is 0 for success, 2 for a mistake in the settings or the input, 130 after a request to stop, and 1 for
any other failure.
"""

import io
import signal
import sys
from collections.abc import Sequence

import typer

from raylm.cli import flags
from raylm.cli.commands import app
from raylm.errors import RaylmError, Stopped
from raylm.terminal import alert

__all__ = ["app", "main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and turn a `RaylmError` into a message and an exit status."""
    # Treat SIGTERM and a lost terminal like Ctrl-C, so that the code that cleans up runs in each case.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup, it stays ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the characters that the output's encoding lacks, as Python already does on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if arguments is None else list(arguments)
    try:
        app(flags.normalize(words, typer.main.get_command(app)), prog_name="raylm")
    except Stopped as error:
        alert(str(error))
        sys.exit(error.exit_status)
    except RaylmError as error:
        alert(f"Error: {error}", "red")
        sys.exit(error.exit_status)
