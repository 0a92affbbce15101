"""Launches a Triton kernel on NumPy arrays, from host code that is written for the occasion."""

import runpy
import tempfile
from pathlib import Path

import numpy as np

import ferrule
import ferrule.foreign

HOST_CODE = """
from ferrule import lang as T

@T.prim_func
def host({parameters}):
    kernel[grid](**arguments({names}))
"""


def compile_launch(kernel, grid, arrays, arguments, **options):
    """`arguments` takes a buffer for each array, and gives the kernel's arguments by name."""
    parameters = (f"t{i}: T.Buffer({x.shape}, '{x.dtype}')" for i, x in enumerate(arrays))
    names = (f"t{i}" for i in range(len(arrays)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "host.py")
        text = HOST_CODE.format(parameters=", ".join(parameters), names=", ".join(names))
        path.write_text(text, encoding="utf-8")
        scope = {"kernel": kernel, "grid": grid, "arguments": arguments}
        host = runpy.run_path(str(path), scope)["host"]
        return ferrule.compile(host, **{"target": "cpu", "check": True, **options})


def launch(kernel, grid, *args, check=True, **named):
    """Those of `args` that are arrays become buffers."""
    arrays = [x for x in args if isinstance(x, np.ndarray)]

    def arguments(*buffers):
        remaining = iter(buffers)
        given = (next(remaining) if isinstance(x, np.ndarray) else x for x in args)
        return dict(zip(kernel.arg_names, given, strict=False)) | named

    compile_launch(kernel, grid, arrays, arguments, check=check)(*arrays)
