"""Calling a user's own CUDA C++."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ferrule import sources
from ferrule.errors import FileError
from ferrule.ir.intrinsic import Access, Intrinsic
from ferrule.ir.nodes import Expr
from ferrule.ir.types import Pointer
from ferrule.lang.builtins import ids, launch
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView, as_sequence
from ferrule.lang.core.context import current, error, require_device, require_host
from ferrule.lang.core.effects import perform
from ferrule.lang.core.provenance import depend_on_the_world
from ferrule.lang.core.slots import SlotTensor

_LANGUAGE = Path(__file__).parents[1]
_NAME = re.compile(r"((?:[A-Za-z_]\w*::)*([A-Za-z_]\w*))(<[\w\s,:*-]*>)?", re.ASCII)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)


def _parameters(name: str, source: str) -> list[str] | None:
    """The parameters in a function's definition, if it is simple enough to find them."""
    match = _NAME.fullmatch(name)
    if match is None:
        raise error(f"{name!r} is not the name of a C++ function")
    found = re.findall(rf"\b{match[2]}\s*\(([^()<>]*)\)\s*\{{", _COMMENT.sub(" ", source))
    return [part for part in found[0].split(",") if part.strip()] if len(found) == 1 else None


def _call(name: str, source: str, args: Sequence[Expr], *, has_result: bool) -> dict[str, Any]:
    """The parts of an intrinsic that calls `name`. It may write through any pointer not const."""
    declared = _parameters(name, source) or []
    operands, accesses = [], []
    for position, arg in enumerate(args):
        operand = f"${position + has_result}"
        if isinstance(arg.type, Pointer):
            text = declared[position] if len(declared) == len(args) else ""
            is_const = bool(re.search(r"\bconst\b[^*]*\*", text))
            accesses.append(Access(position, "read" if is_const else "write"))
            pointee = arg.type.pointee
            if (
                pointee.is_narrow_float
                or pointee.lanes > 1
                or (pointee.is_integer and pointee.bits == 64)
            ):
                operand = f"fr::AnyPointer<{'const ' * is_const}void>{{{operand}}}"
        operands.append(operand)
    template = f"{'$0 = ' * has_result}::{name}({', '.join(operands)})"
    return {"cuda": template, "accesses": tuple(accesses), "where": "device"}


def _argument(value: Any) -> Expr:
    if isinstance(value, BufferView) and not value.is_dense:
        raise error(f"`{value.ir.name}` is not contiguous, so a pointer cannot stand for it")
    return values.as_expr(value.data if isinstance(value, BufferView | SlotTensor) else value)


def func_call(name: str, *args: Any, source_code: str, return_type: str = "void") -> Any:
    """Call the `__device__` function `name`, which `source_code` defines.

    Plain C++ runs on the CPU too. Code that needs CUDA's built-ins is refused there.
    """
    require_device("T.cuda.func_call")
    result = None if return_type == "void" else values.as_dtype(return_type)
    operands = [_argument(arg) for arg in args]
    parts = _call(name, source_code, operands, has_result=result is not None)
    op = Intrinsic(name, cpu=parts["cuda"], user_source=source_code, **parts)
    return perform(op, *operands, result=result)


def kernel(path: str | os.PathLike[str], name: str) -> Callable[..., None]:
    """The `__global__` function `name` of a `.cu` file, for host code to launch on a GPU.

    A relative path starts at the Python file that names it, or else at the working directory.

    Call the result with its arguments, `grid=`, `block=` and optionally `shared_bytes=`. A tensor
    is passed as its pointer, and a number in the type that the kernel declares.
    """
    caller = sys._getframe(1).f_code.co_filename
    if Path(caller).is_relative_to(_LANGUAGE):  # The parser calls for the line that it is at.
        caller = current().span.file
    folder = Path(caller).absolute().parent
    file = folder / path if os.path.isfile(folder / path) else Path(path).absolute()

    def read() -> str:
        depend_on_the_world()
        try:
            return sources.read_cuda(file, folder)
        except (OSError, ValueError) as failure:
            raise FileError(
                f"cannot read the CUDA source {str(folder / path)!r}: {failure}"
            ) from None

    text = read()
    _parameters(name, text)
    match = _NAME.fullmatch(name)
    assert match
    if not re.search(rf'\b{match[2]}\b|#\s*include\s*"', text):
        raise FileError(f"{file} defines no kernel called `{match[2]}`")

    def launch_it(*args: Any, grid: Any, block: Any, shared_bytes: Any = 0) -> None:
        builder = require_host(f"launching `{name}`")
        text = read()  # It may have been edited since.
        declared = _parameters(name, text)
        if declared is not None and len(args) != len(declared) and "=" not in "".join(declared):
            raise error(f"`{name}` takes {len(declared)} arguments, but {len(args)} are given")
        operands = [builder.share(_argument(arg), "argument") for arg in args]
        parts = _call(name, text, operands, has_result=False)
        host, device = builder.frame, launch.Kernel(name=f"launch_of_{match[2]}")
        builder.frames.append(device)
        ids.cta_id(as_sequence(grid))
        ids.thread_id(as_sequence(block))
        launch.attr({"tirx.dyn_smem_bytes": shared_bytes})
        perform(Intrinsic(name, cpu="", user_source=text, user_file=str(file), **parts), *operands)
        builder.end_kernel_above(host)

    return launch_it
