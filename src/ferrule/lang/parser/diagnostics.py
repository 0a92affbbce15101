"""Turning what goes wrong in Python into errors that name the user's line."""

from __future__ import annotations

import ast
import inspect
import traceback
from collections.abc import Sequence
from typing import Any

from ferrule.errors import FerruleError, KernelError, Span, did_you_mean
from ferrule.lang.core.authorship import is_users_file
from ferrule.lang.core.context import error
from ferrule.lang.core.extensions import Aggregate, stand_ins
from ferrule.lang.core.sequences import Spread
from ferrule.lang.core.values import Value

_CONSTRUCTS = {
    "NamedExpr": "`:=`",
    "ImportFrom": "`import`",
    "ClassDef": "`class`",
    "Delete": "`del`",
    "AsyncFunctionDef": "`async def`",
    "YieldFrom": "`yield`",
}
# Parts of TIRx that a spelling suggestion would only confuse with something else.
_ABSENT = {
    **dict.fromkeys(("grid_sync", "cluster_sync"), "split the work into two launches"),
    **dict.fromkeys(
        ("TileLayout", "ComposeLayout", "tile"), "use ferrule.tile, or index the buffer by hand"
    ),
    **dict.fromkeys(("TMEMPool", "tcgen05"), "use shared memory and mma.sync"),
    "env_thread": 'write `tx = T.launch_thread("threadIdx.x", extent)`',
    "mov_sreg": "use the scope ids, or T.cuda.func_call",
}
# For wrappers that were written for PyTorch's tensors.
_TENSOR_METHODS = {
    "numel": "use `.size`",
    "dim": "use `.ndim`",
    "contiguous": "leave it out: inputs are contiguous",
    "zero_": "store the zeros in a T.parallel loop",
}


def missing_attribute(owner: object, node: ast.Attribute) -> FerruleError:
    if inspect.ismodule(owner) and owner.__name__.startswith("ferrule") and node.attr in _ABSENT:
        return error(f"`{ast.unparse(node)}` is not supported", _ABSENT[node.attr])
    public = getattr(owner, "__all__", None) or [name for name in dir(owner) if name[0] != "_"]
    name = ast.unparse(node.value)
    # A library can say what it has in place of a name that people know from elsewhere.
    instead = inspect.getattr_static(
        owner, "_instead", _TENSOR_METHODS if "stride" in public else {}
    )
    hint = instead.get(node.attr) or did_you_mean(node.attr, public)
    if name == "T" and isinstance(owner, Value):
        hint = "here `T` is a number, such as an extent of that name, and hides the language"
    return error(f"`{name}` has no attribute `{node.attr}`", hint)


def unsupported(node: ast.AST, hint: str = "") -> FerruleError:
    kind = type(node).__name__
    what = _CONSTRUCTS.get(kind, f"`{kind.lower()}`")
    hint = hint or "an undecorated Python function, called while parsing, can use all of Python"
    return error(f"{what} is not supported in a kernel", hint)


def move_into_helper(failure: Exception, call: Span) -> None:
    """Point at the line of the user's plain Python function in which a failure arose."""
    is_placed = isinstance(failure, KernelError) and failure.span != call
    if is_placed or isinstance(failure, RecursionError):
        return
    launcher = _depth_of_foreign_launcher(failure)
    frames = traceback.extract_tb(failure.__traceback__, launcher)
    own = [frame for frame in frames if is_users_file(frame.filename)]
    if own:
        frame = own[-1]
        if launcher is not None:
            failure = error(
                f"`{frame.name}` is a plain Python function, so it cannot launch a kernel",
                "decorate it with @T.inline",
            )
        end = frame.end_colno if frame.end_lineno == frame.lineno else 0
        moved = located(
            failure, Span(frame.filename, frame.lineno or 0, frame.colno or 0, end or 0)
        )
        moved.callers.append(call)
        raise moved from failure


def _depth_of_foreign_launcher(failure: Exception) -> int | None:
    """Where the traceback enters Triton, if that tried to launch on tensors that hold no data."""
    frames = [frame for frame, _ in traceback.walk_tb(failure.__traceback__)]
    foreign = [x for x in frames if x.f_globals.get("__name__", "").partition(".")[0] in stand_ins]
    return frames.index(foreign[0]) if any(x.f_code.co_name == "run" for x in foreign) else None


def located(failure: Exception, span: Span) -> KernelError:
    if isinstance(failure, KernelError):
        return KernelError(span, failure.problem, failure.hint)
    prefix = "" if isinstance(failure, FerruleError) else f"{type(failure).__name__}: "
    return KernelError(span, f"{prefix}{failure}")


def explain_numpy_function(function: Any, args: Sequence[object]) -> None:
    if type(function).__name__ == "ufunc" and any(isinstance(x, Value | Aggregate) for x in args):
        raise error(
            f"NumPy's `{function.__name__}` cannot take a value that is only known at run time",
            "use an operator or a function of T, such as T.exp or T.max",
        )


def explain_wrong_arguments(
    name: str, function: Any, args: Sequence[Any], options: dict[str, Any]
) -> None:
    if isinstance(function, Value | int):
        hint = "an extent is `.shape[axis]`" * name.endswith(".size")
        raise error(f"`{name}` is a number, and cannot be called", hint)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    bind_arguments(name, signature, args, options)


def bind_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], options: dict[str, Any]
) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **options)
    except TypeError as failure:
        names = ", ".join(name for name in signature.parameters if not name.startswith("_"))
        raise error(f"wrong arguments for `{name}`: {failure}", f"it takes ({names})") from None
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    for spread in (arg for arg in args if isinstance(arg, Spread)):
        starred = [p.name for p in signature.parameters.values() if p.kind is p.VAR_POSITIONAL]
        if not starred or [id(arg) for arg in arguments[starred[0]]] != [id(spread)]:
            raise error(
                f"`*{spread.items.name}` must be all of a `*` parameter of `{name}`",
                "pass it without the star",
            )
        arguments[starred[0]] = spread.items
    return arguments
