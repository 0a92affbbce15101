"""The `ferrule` command.

Each command is the function `command` of its module in `commands`. Those modules import the rest
of Ferrule inside that function, which keeps `--help` quick.
"""

from __future__ import annotations

import importlib
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import ferrule
from ferrule.cli import terminal

__all__ = ["main"]

_COMMANDS: list[str] = [
    # In the order that `--help` lists them.
    "init",
    "check",
    "run",
    "build",
    "export",
    "quantize",
    "rewrite",
    "tune",
    "inspect",
    "bench",
    "doctor",
]


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.show(f"ferrule {ferrule.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Write a GPU kernel in Python, test it without a GPU, and ship it as a native plugin."""


def _application() -> typer.Typer:
    application = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.commands.{name}")
        application.command(name, epilog=f"\b\nExample:\n  {module.EXAMPLE}")(module.command)
    return application


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits with its status."""
    # Being terminated unwinds like Ctrl-C, so that unfinished files are removed.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with terminal.reporting_system_errors():
            _application()(args=arguments, prog_name="ferrule")
    except ferrule.FerruleError as error:
        terminal.note(f"error: {error}")
        sys.exit(1)
    except MemoryError:
        terminal.note("error: out of memory")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
