"""An in-place operator's twin, which changes nothing and returns every output, as ONNX needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ferrule.hosts.torch.dispatch.wiring import Wiring
from ferrule.hosts.torch.schema import Schema
from ferrule.runtime.torch_internals import functionalize_for_onnx


def define_functional(
    library: torch.library.Library, wiring: Wiring, schema: Schema, fake: Callable[..., Any]
) -> Any:
    """Returns the twin. An ONNX export calls it for the operator, and assigns its results."""

    def run_on_copies(*given: Any) -> Any:
        arguments = schema.complete(given)
        for position in schema.mutated:
            arguments[position] = arguments[position].clone()
        return wiring.outputs(arguments, wiring.overload()(*arguments))

    def call_and_assign(*given: Any, **named: Any) -> Any:
        arguments = schema.complete(given, named)
        outputs = functional(*arguments)
        listed = outputs if isinstance(outputs, tuple) else [outputs]
        for output, position in zip(listed, schema.in_place, strict=True):
            if position is not None:
                arguments[position].copy_(output)
        return wiring.returned(outputs)

    name = f"{wiring.name}_functional"
    library.define(name + schema.functional_text)
    library.impl(name, run_on_copies, "CompositeExplicitAutograd")
    functional = wiring._replace(name=name).overload()
    torch.library.register_fake(functional, fake, lib=library)
    functionalize_for_onnx(wiring.overload(), call_and_assign, library)
    return functional
