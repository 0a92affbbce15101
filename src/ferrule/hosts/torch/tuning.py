"""Choosing the tactics of a model's modules by timing them on example inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.modules import ArrayModule
from ferrule.hosts.torch.operators import registered
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import devices
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import Array
from ferrule.runtime.tensor import to_numpy

Seconds = Mapping[int, float]  # For each tactic, the default first.


def pin_tactics(
    model: Any,
    run: Callable[[], object],
    time_call: Callable[[Plugin, Sequence[Array | None], Device], Seconds],
    winner: Callable[[Seconds], int],
) -> dict[str, int]:
    """The tactic that each module now has, of those that `run` reaches and that have a choice."""
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module to tune, but got a {type(model).__name__}")
    modules = {name: each for name, each in model.named_modules() if isinstance(each, ArrayModule)}
    calls: dict[str, list[Seconds]] = defaultdict(list)

    def time_and_run(name: str, /, *given: Any, **named: Any) -> Any:
        operator = registered[modules[name]._key]
        arguments = operator.schema.complete(given, named)
        for position in operator.schema.mutated:  # Timing must not change the model's state.
            arguments[position] = arguments[position].clone()
        results = operator.run(*given, **named)
        plugin, inputs, _ = operator.call_of(arguments)
        outputs = operator.wiring.outputs(arguments, results)
        device = devices.resolve((outputs[0] if isinstance(outputs, tuple) else outputs).device)
        arrays = [x if x is None else to_numpy(_detached(x)) for x in inputs]
        if seconds := time_call(plugin, arrays, device):
            calls[name].append(seconds)
        return results

    try:
        for name, module in modules.items():
            module._in_place_of_operator = partial(time_and_run, name)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            run()
    finally:
        for module in modules.values():
            module._in_place_of_operator = None
    pins = {name: winner(_totals(each)) for name, each in calls.items()}
    for name, tactic in pins.items():
        modules[name]._pinned_tactic = tactic
    return pins


def _totals(calls: Sequence[Seconds]) -> Seconds:
    """A call to which a tactic does not apply runs its default instead."""
    tactics = dict.fromkeys(tactic for seconds in calls for tactic in seconds)
    return {
        tactic: sum(seconds.get(tactic, next(iter(seconds.values()))) for seconds in calls)
        for tactic in tactics
    }


def _detached(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) else value.detach()
