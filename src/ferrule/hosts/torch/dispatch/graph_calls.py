"""Puts the functions of `ferrule.ops` into the graphs of `torch.compile`, as their operators.

Dynamo traces `in_graph` in place of a `traceable` function, and runs `_describe` for real.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ferrule.errors import FerruleError
from ferrule.hosts.torch.dispatch.bound import bound_operator, untraced
from ferrule.hosts.torch.dispatch.wiring import Wiring
from ferrule.plugins.calling.watched import finders
from ferrule.quantization.weights import QuantizedWeight
from ferrule.runtime.torch_internals import break_graph

# Tensors that graphs read as inputs. Dynamo looks at a module's attributes afresh each time, so
# it sees those that were added during the trace.
_tensors = ModuleType("tensors")
_numbers = itertools.count()
_WEIGHT = "a weight at this address"


def in_graph(finder: int, options: tuple[Any, ...]) -> Any:
    def outside_the_graph(reason: str) -> Any:
        break_graph(reason)
        return _find_eagerly(finder, options)

    if not _is_constant(options):
        return outside_the_graph("an option of a Ferrule operator is not a Python constant")
    kind, found = _describe(guard_scalar(finder), _specialised(options))
    if kind == "error":
        return outside_the_graph(found)
    if kind == "array":
        return found and getattr(_tensors, found)
    places, settings, arrays, is_used = found
    wiring = Wiring(*places)

    def call(*inputs: Any) -> Any:
        if not all(x is None or isinstance(x, torch.Tensor) for x in inputs):
            break_graph("an input of a Ferrule operator is not a PyTorch tensor")
            return _call_eagerly(finder, options, inputs)
        arguments = wiring.with_inputs(settings, inputs)
        for position, name in arrays:
            arguments[position] = getattr(_tensors, name)
        outputs = wiring.outputs(arguments, wiring.overload()(*arguments))
        if not isinstance(outputs, tuple):
            return outputs
        return tuple([y if keep else None for y, keep in zip(outputs, is_used, strict=True)])

    return call


def _is_constant(option: Any) -> bool:
    if isinstance(option, (tuple, list)):
        return all(_is_constant(each) for each in option)
    return option is None or isinstance(option, (int, float, str, torch.dtype, QuantizedWeight))


def _specialised(option: Any) -> Any:
    """Guards on its value. Older releases of PyTorch pass only literals to `_describe`."""
    if isinstance(option, (tuple, list)):
        return tuple([_specialised(each) for each in option])
    if isinstance(option, QuantizedWeight):
        return _WEIGHT, id(option)
    return guard_scalar(option) if isinstance(option, (int, float)) else option


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe(finder: int, specialised: tuple[Any, ...]) -> tuple[str, Any]:
    """What the function finds, in literals."""
    options = [
        ctypes.cast(each[1], ctypes.py_object).value
        if isinstance(each, tuple) and each[:1] == (_WEIGHT,)
        else each
        for each in specialised
    ]
    try:
        found = finders[finder](*options)
    except FerruleError as error:  # The eager call raises it, where the user can catch it.
        return "error", str(error)
    if isinstance(found, np.ndarray | None):
        return "array", None if found is None else _keep(untraced(found), found)
    plugin = getattr(found, "plugin", found)
    bound = bound_operator(plugin)
    arrays = [(at, _keep(x, plugin)) for at, x in bound.arrays.items()]
    settings = [tuple(each) if isinstance(each, list) else each for each in bound.arguments]
    is_used = [*map(bool, getattr(found, "is_used", ())), *[True] * len(plugin.creator.outputs)]
    wiring = bound.wiring
    return "call", (
        tuple(wiring),
        tuple(settings),
        tuple(arrays),
        tuple(is_used[: len(wiring.in_place)]),
    )


def _keep(tensor: torch.Tensor, owner: object) -> str:
    """Its name in `_tensors`, for as long as the owner lives. No name is ever used again."""
    name = f"array{next(_numbers)}"
    setattr(_tensors, name, tensor)
    weakref.finalize(owner, delattr, _tensors, name)
    return name


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_eagerly(finder: int, options: tuple[Any, ...]) -> Any:
    return finders[finder](*options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_eagerly(finder: int, options: tuple[Any, ...], inputs: tuple[Any, ...]) -> Any:
    return finders[finder](*options)(*inputs)
