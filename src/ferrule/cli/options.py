"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugins", metavar="FILE", help="A plugin file or an exported library. Repeatable."
    ),
]
Device = Annotated[
    str,
    typer.Option(
        "--device", metavar="DEVICE", help="cpu, cuda, cuda:N, or auto for the GPU if there is one."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for a script to read.")]
