"""`ferrule init`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import terminal
from ferrule.errors import FileError
from ferrule.files import write_atomically

EXAMPLE = "ferrule init my_plugin"


def _model() -> bytes:
    from onnx import TensorProto, helper

    node = helper.make_node(
        "SoftShrink",
        ["x"],
        ["y"],
        name="shrink",
        domain="example",
        plugin_namespace="example",
        plugin_version="1",
        margin=1.0,
    )
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 4]) for name in "xy")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("example", 1)]
    graph = helper.make_graph([node], "example", [x], [y])
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it does not exist.")],
) -> None:
    """Start a plugin project, with a test and a model."""
    templates = sorted((Path(__file__).parents[1] / "template").glob("*.txt"))
    files = {path.stem: path.read_bytes() for path in templates} | {"model.onnx": _model()}
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise FileError(f"{folder} already has {', '.join(taken)}. Choose another folder")
    with contextlib.ExitStack() as undo:
        for name, contents in files.items():
            with write_atomically(folder / name) as file:
                file.write(contents)
            undo.callback((folder / name).unlink)
        undo.pop_all()
    terminal.show(f"Wrote {', '.join(files)} in {terminal.printable(folder)}. There, try:\n")
    terminal.show("  ferrule run model.onnx --plugins plugins.py --input x=input.csv")
