"""A direct call of a plugin that PyTorch may be tracing, casting or differentiating."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import ferrule
from ferrule.runtime.bridge import library_of, torch_calls

if TYPE_CHECKING:
    from ferrule.plugins.calling.plugin import Plugin

Finder = TypeVar("Finder", bound=Callable[..., Any])
finders: list[Callable[..., Any]] = []  # Dynamo is given their positions, which are constants.


class TorchHost(Protocol):
    """What `hosts/torch/direct_calls.py` does for these calls."""

    def through_operator(self, plugin: Plugin, inputs: Sequence[Any], tactic: int) -> Any: ...
    def watched_call(self, plugin: Plugin, arguments: Sequence[Any]) -> Any: ...
    def in_graph(self, finder: int, options: tuple[Any, ...]) -> Any: ...
    def always_repeats(self, tensor: Any, axis: int) -> bool: ...


_host: TorchHost


def use_torch_host(host: TorchHost) -> None:
    """`ferrule.torch` calls this when it is imported."""
    global _host
    _host = host


def _torch_host() -> TorchHost:
    ferrule.torch  # noqa: B018  The package loads it on first use.
    return _host


def traceable(find: Finder) -> Finder:
    """Lets `torch.compile` trace a function that finds a `Plugin`, a `direct` call or an array.

    It runs once, while Dynamo traces, and a call of what it found becomes the plugin's operator.
    An array becomes a tensor on the CPU. Any other call of the function costs nothing more.
    """
    position = len(finders)
    finders.append(find)
    vars(find)["_torchdynamo_inline"] = lambda *options: _torch_host().in_graph(position, options)
    return find


def is_intercepted(inputs: Sequence[object]) -> bool:
    """Whether what PyTorch computes from these now may be a tracer's value, and not a real one."""
    return "torch" in map(library_of, inputs) and bool(torch_calls().why_operator_is_needed(inputs))


def always_repeats(tensor: object, axis: int) -> bool:
    """Whether a PyTorch tensor's axis of stride 0 is so too whenever a graph replays this call."""
    return _torch_host().always_repeats(tensor, axis)


def through_operator(plugin: Plugin, inputs: Sequence[object], tactic: int) -> Any:
    return _torch_host().through_operator(plugin, inputs, tactic)


def divert(alive: Callable[[], Plugin | None], wanted: int, *arguments: Any) -> Any:
    """Takes over from `call_plugin` of native/direct_call.cpp, with the same arguments."""
    plugin = alive()
    assert plugin
    results = _torch_host().watched_call(plugin, arguments)
    if wanted == -1 or not isinstance(results, tuple):
        return results
    return tuple([each if wanted >> index & 1 else None for index, each in enumerate(results)])
