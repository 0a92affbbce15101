"""The types that a plugin's inputs are given under `torch.autocast`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.dispatch.fake import takes_types
from ferrule.ir.types import MAX_RANK
from ferrule.onnx_files.plugin_nodes import constant_count
from ferrule.plugins.calling.access import inputs_for
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi

Rule = Literal["promote", "lower", "float32"]
Types = tuple[torch.dtype | None, ...]  # For each input, the type to cast it to, if any.
_CASTABLE = torch.float32, torch.float16, torch.bfloat16
_decided: WeakKeyDictionary[Plugin, dict[tuple[object, ...], Types]] = WeakKeyDictionary()


def check_rule(rule: object) -> None:
    if rule not in get_args(Rule):
        raise ArgumentError(f"autocast is one of {get_args(Rule)}, not {rule!r:.80}")


def autocast(plugin: Plugin, inputs: Sequence[Any], rule: Rule) -> Sequence[Any]:
    """The inputs, with those cast that the rule asks for. Constant inputs come last, and stay."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    device = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
    if not torch.is_autocast_enabled(device):
        return inputs
    lower = torch.get_autocast_dtype(device)
    forms = [(x.dtype, x.ndim) if isinstance(x, torch.Tensor) else x is None for x in inputs]
    known, key = _decided.setdefault(plugin, {}), (rule, lower, *forms)
    if (types := known.get(key)) is None:
        types = known[key] = _decide(plugin, inputs, rule, lower)
    if not types:
        return inputs
    return [x if dtype is None else x.to(dtype) for x, dtype in zip(inputs, types, strict=True)]


def _decide(plugin: Plugin, inputs: Sequence[Any], rule: Rule, lower: torch.dtype) -> Types:
    """Empty if the inputs stay, as they do when no cast would make the plugin take them."""
    if len(inputs) > abi.MAX_TENSORS or not all(map(_is_described, inputs)):
        return ()
    first = {"promote": None, "lower": lower, "float32": torch.float32}[rule]
    # Shape rules may relate the types of two groups, which float32 throughout nearly always suits.
    for wanted in (first, torch.float32, lower):
        types = _group_types(plugin, inputs, wanted, lower)
        if takes_types(plugin, inputs, types):
            return types if any(types) else ()
    return ()


def _is_described(x: object) -> bool:
    """Whether `takes_types` can read it: a PyTorch tensor, a shape input or an absent one."""
    if isinstance(x, np.ndarray):
        return x.ndim == 1 and x.dtype == np.int64
    return x.ndim <= MAX_RANK if isinstance(x, torch.Tensor) else isinstance(x, list | None)


def _group_types(
    plugin: Plugin, inputs: Sequence[Any], wanted: torch.dtype | None, lower: torch.dtype
) -> Types:
    """Inputs that are `like` each other get one type: `wanted`, or else the widest among them."""
    infos = inputs_for(plugin.creator, count := len(inputs) - constant_count(plugin))
    groups: dict[int, list[int]] = defaultdict(list)
    for index, (info, x) in enumerate(zip(infos, inputs[:count], strict=False)):
        if isinstance(x, torch.Tensor) and x.dtype in _CASTABLE:
            own = min(index, len(plugin.creator.inputs) - 1)
            groups[own if info.like is None else info.like].append(index)
    types: list[torch.dtype | None] = [None] * len(inputs)
    for leader, members in groups.items():
        accepted = [getattr(torch, name) for name in infos[leader].dtypes]
        widest = reduce(torch.promote_types, (inputs[index].dtype for index in members))
        written = [inputs[index].dtype for index in members if infos[index].inplace]
        if len(set(written)) > 1:  # A cast would leave the caller's tensor unwritten.
            continue
        choices = written or [wanted, widest, torch.float32, lower]
        if chosen := next((dtype for dtype in choices if dtype in accepted), None):
            for index in members:
                types[index] = None if inputs[index].dtype == chosen else chosen
    return tuple(types)
