"""Calls an operator as its plugin is called. Dynamo traces this file, so it is plain Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.schema import Key, Schema, torch_name


class Wiring(NamedTuple):
    """Where an operator is in `torch.ops`, and where its plugin's tensors are in its schema."""

    namespace: str
    name: str
    inputs: tuple[int, ...]
    is_variadic: bool  # Whether the last of those is a list.
    in_place: tuple[int | None, ...]  # For each output, the argument that it is, if any.

    def overload(self) -> Any:
        return getattr(getattr(torch.ops, self.namespace), self.name).default

    def with_inputs(self, arguments: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        count = len(self.inputs)
        if self.is_variadic:
            if len(inputs) < count:
                raise ArgumentError(
                    f"{self.name} takes {count} or more inputs, but got {len(inputs)}"
                )
            inputs = [*inputs[: count - 1], list(inputs[count - 1 :])]
        elif len(inputs) > count:
            raise ArgumentError(f"{self.name} takes {count} inputs, but got {len(inputs)}")
        placed = list(arguments)
        for position, value in zip(self.inputs, inputs, strict=False):
            placed[position] = value
        return placed

    def inputs_of(self, arguments: Sequence[Any]) -> list[Any]:
        inputs = [arguments[position] for position in self.inputs]
        if self.is_variadic:
            if not inputs[-1]:
                raise ArgumentError(f"{self.name} needs at least one tensor in its list")
            inputs += inputs.pop()
        return inputs

    def returned(self, outputs: Any) -> Any:
        """What the operator returns, given what the plugin does. It leaves out in-place outputs."""
        outputs = outputs if len(self.in_place) > 1 else [outputs]
        kept = [y for y, same in zip(outputs, self.in_place, strict=True) if same is None]
        return tuple(kept) if len(kept) > 1 else kept[0] if kept else None

    def outputs(self, arguments: Sequence[Any], returned: Any) -> Any:
        """The inverse of `returned`."""
        rest = list(returned) if isinstance(returned, tuple) else [returned]
        outputs = [rest.pop(0) if same is None else arguments[same] for same in self.in_place]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


def wiring_of(key: Key, schema: Schema) -> Wiring:
    return Wiring(*torch_name(key), tuple(schema.inputs), schema.is_variadic, schema.in_place)
