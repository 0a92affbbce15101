"""Running the `ferrule` command in this process."""

import contextlib
import io
from typing import NamedTuple

from ferrule.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def ferrule_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    status = 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, out.getvalue(), err.getvalue())
