"""A direct call of a plugin on tensors that PyTorch is watching, or that are not dense.

This module is the `TorchHost` of `plugins/calling/watched.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.dispatch.autocast import autocast
from ferrule.hosts.torch.dispatch.bound import bound_operator
from ferrule.hosts.torch.operators import registered
from ferrule.hosts.torch.schema import key_of
from ferrule.plugins.calling import registry
from ferrule.plugins.calling.access import host_call, in_place_outputs
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import torch_calls, torch_internals


def watched_call(plugin: Plugin, arguments: Sequence[Any]) -> Any:
    """The arguments are those of `call_plugin` in native/direct_call.cpp."""
    creator, tactic, inputs = plugin.creator, arguments[0], arguments[4:]
    operator = registered.get(key_of(creator))
    is_preferred = torch_calls.is_operator_preferred(inputs) or (
        operator and operator.gradients.backward and torch_calls.needs_gradient(inputs)
    )
    if torch_calls.why_operator_is_needed(inputs) or (is_preferred and _has_operator(plugin)):
        return through_operator(plugin, inputs, tactic)
    torch_calls.refuse_tangents(creator.name, inputs)
    if torch_internals.is_autocasting():
        inputs = autocast(plugin, inputs, operator.autocast if operator else "promote")
    in_place = in_place_outputs(creator).values()
    dense = [
        x.contiguous() if _is_strided(x) and index not in in_place else x
        for index, x in enumerate(inputs)
    ]
    results = host_call(plugin)(*arguments[:4], *dense)
    written = results if isinstance(results, tuple) else [results]
    torch_calls.record_dependence(creator.name, inputs, written)
    return results


def _is_strided(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided


def through_operator(plugin: Plugin, inputs: Sequence[Any], tactic: int) -> Any:
    if not _has_operator(plugin):
        raise ArgumentError(
            f"PyTorch cannot see a direct call of {plugin.creator.name}, and "
            f"{torch_calls.why_operator_is_needed(inputs)}. Only a plugin of the creator that the "
            "registry has under its name can be an operator"
        )
    return bound_operator(plugin)(inputs, tactic)


def _has_operator(plugin: Plugin) -> bool:
    """Not if the operator of that name would run other code, as for an emulated plugin."""
    return registry.exact(*key_of(plugin.creator)) is plugin.creator


def in_graph(finder: int, options: tuple[Any, ...]) -> Any:
    # Not at the top: it imports Dynamo, which takes seconds.
    from ferrule.hosts.torch.dispatch import graph_calls

    return graph_calls.in_graph(finder, options)


def always_repeats(tensor: torch.Tensor, axis: int) -> bool:
    """For an axis of stride 0. Only `torch.compile` checks the strides of a graph's inputs."""
    if torch.compiler.is_dynamo_compiling():
        return not torch.compiler.is_exporting()
    return not torch_internals.is_recording() or torch_internals.is_expanded_in_graph(tensor, axis)
