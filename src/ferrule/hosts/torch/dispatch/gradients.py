"""The backward pass of an operator: a call of the plugin that was named for it, or an error."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ferrule.errors import PluginError
from ferrule.hosts.torch.dispatch.wiring import wiring_of
from ferrule.hosts.torch.schema import Schema, key_of
from ferrule.plugins.calling.library import Creator
from ferrule.runtime.torch_calls import form_of, no_gradient, refusal

_PREFIX = "grad_"


class _Source(NamedTuple):
    """Of an argument of the backward operator, in the forward call."""

    kind: Literal["argument", "output", "gradient"]
    position: int
    default: object = None  # For a field that the forward call leaves out.


class Backward:
    """A plugin that computes another's gradients. Their tensors and fields are matched by name."""

    def __init__(self, forward: Creator, backward: Creator, second_order: Gradients) -> None:
        self.name, self.schema, self.second_order = backward.name, Schema(backward), second_order
        self.wiring = wiring_of(key_of(backward), self.schema)
        ours = Schema(forward)
        subject = f"{backward.name} cannot be the backward of {forward.name}"
        if ours.mutated or self.schema.mutated:
            raise PluginError(f"{subject}: neither may have an in-place input")
        defaults = {
            info.name: np.asarray(info.default).tolist()
            for info in forward.fields
            if info.kind != "array"
        }
        offered = {
            (each.name, each.type): _Source("argument", position, defaults.get(each.name))
            for position, each in enumerate(ours.parameters[:-1])
        }
        for position, output in enumerate(forward.outputs):
            offered[output.name, "Tensor"] = _Source("output", position)
            offered[_PREFIX + output.name, "Tensor"] = _Source("gradient", position)
        self.sources = [offered.get((each.name, each.type)) for each in self.schema.parameters]
        self.sources[-1] = None  # Its tactics are its own.
        for each, source in zip(self.schema.parameters, self.sources, strict=True):
            is_shared = any(each.name == name for name, _ in offered) and each.role != "tactic"
            if source is None and (each.required or each.role == "input" or is_shared):
                listed = ", ".join(f"{kind} {name}" for name, kind in offered)
                raise PluginError(
                    f"{subject}: it takes {each.type} {each.name}, not one of {listed}"
                )
        self.differentiated = {s.position for s in self.sources if s and s.kind == "gradient"}
        if not self.differentiated:
            raise PluginError(
                f"{subject}: it needs an input such as `{_PREFIX}{forward.outputs[0].name}`"
            )
        read = {s.position for s in self.sources if s and s.kind == "output"}
        self.reads_detached_output = bool(read - self.differentiated)
        wanted = {
            _PREFIX + each.name: position
            for position, each in enumerate(ours.parameters)
            if each.type == "Tensor"
        }
        for output in backward.outputs:
            if output.name not in wanted and not output.is_size_tensor:
                raise PluginError(
                    f"{subject}: its output `{output.name}` is not one of {', '.join(wanted)}"
                )
        # For each of its outputs, the forward argument whose gradient that is.
        self.targets = [wanted.get(output.name) for output in backward.outputs]
        self.identity = repr((key_of(backward), self.sources, self.targets))


class Gradients:
    """The two halves that `torch.library.register_autograd` takes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.backward: Backward | None = None

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Only what the backward plugin takes is kept."""
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.set_materialize_grads(False)
        ctx.inputs, ctx.outputs = ([_form(each) for each in side] for side in (inputs, outputs))
        ctx.plugin = backward = self.backward
        if backward is None:
            return
        ctx.mark_non_differentiable(
            *[y for index, y in enumerate(outputs) if index not in backward.differentiated]
        )
        known = {"argument": inputs, "output": outputs, "gradient": [None] * len(outputs)}
        arguments = [source and known[source.kind][source.position] for source in backward.sources]
        leaves, ctx.structure = pytree.tree_flatten(arguments)
        ctx.save_for_backward(*[x if isinstance(x, torch.Tensor) else None for x in leaves])
        ctx.constants = [None if isinstance(x, torch.Tensor) else x for x in leaves]

    def compute(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        backward: Backward | None = ctx.plugin
        flowing = {position: each for position, each in enumerate(gradients) if each is not None}
        found: dict[int | None, Any] = {}
        if backward is None:
            problem = str(no_gradient(self._name))
        else:
            found = _run(backward, ctx, flowing)
            problem = (
                f"an argument of {self._name} requires a gradient that {backward.name} does not "
                "compute. Detach it"
            )

        def gradient(position: int, form: Any, is_needed: Any) -> Any:
            if isinstance(is_needed, list):  # Of variadic inputs.
                return [gradient(position, *each) for each in zip(form, is_needed, strict=True)]
            if not is_needed or not flowing:
                return None
            if position not in found:
                return refusal(list(flowing.values()), *form, problem)
            shape, _, device = form
            return found[position].reshape(shape).to(device)  # An array's comes flat.

        return tuple(map(gradient, range(len(ctx.inputs)), ctx.inputs, ctx.needs_input_grad))


def _form(value: Any) -> Any:
    if isinstance(value, list):
        return [_form(each) for each in value]
    return form_of(value) if torch.is_tensor(value) else None


def _run(backward: Backward, ctx: Any, flowing: dict[int, Any]) -> dict[int | None, Any]:
    if (
        backward.reads_detached_output
        and backward.second_order.backward
        and torch.is_grad_enabled()
    ):
        raise PluginError(
            f"{backward.name} reads an output whose gradient it does not take, so its own "
            "gradient would lack a term"
        )
    saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
    leaves = [constant if tensor is None else tensor for tensor, constant in saved]
    arguments = pytree.tree_unflatten(leaves, ctx.structure)
    for index, source in enumerate(backward.sources):
        if source and source.kind == "gradient":
            shape, dtype, device = ctx.outputs[source.position]
            given = flowing.get(source.position)
            arguments[index] = (
                torch.zeros(shape, dtype=dtype, device=device) if given is None else given
            )
        elif source and arguments[index] is None:
            arguments[index] = source.default
    results = backward.wiring.overload()(*arguments)
    results = results if isinstance(results, tuple) else [results]
    return dict(zip(backward.targets, results, strict=True))
