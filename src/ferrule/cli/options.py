"""Options that several commands share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from ferrule.errors import ArgumentError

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
PluginNames = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="NAME", help="Only this plugin of the file. Repeatable."),
]
Fields = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="NAME=VALUE", help="JSON, or plain text. Repeatable."),
]
Domain = Annotated[
    str | None,
    typer.Option(
        "--domain",
        metavar="trt.plugins",
        help="The domain of the new nodes, for ONNX Runtime's TensorRT provider.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for a script to read.")]
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or a .plan file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="An input: .npy, .npz, .safetensors, .pb, an image or a text matrix. Repeatable.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=MIN:OPT:MAX",
        help="The range of an input (x=1x784:8x784:64x784) or of a named dimension "
        "(batch=1:8:64). One value fixes it. Repeatable.",
    ),
]


def parse_field(argument: str) -> tuple[str, object]:
    name, separator, text = argument.partition("=")
    if not name or not separator:
        raise ArgumentError(f"--field takes NAME=VALUE, like margin=0.5, but got {argument!r}")
    try:
        return name, json.loads(text)
    except (ValueError, RecursionError):
        return name, text
