"""A direct call of a plugin that PyTorch may be tracing or differentiating."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ferrule.errors import ArgumentError
from ferrule.runtime.bridge import library_of, torch_calls

if TYPE_CHECKING:
    from ferrule.plugins.calling.plugin import Plugin

# For a plugin, a function of (inputs, tactic) that calls its operator, or None if it has none.
FindOperator: TypeAlias = "Callable[[Plugin], Callable[[Sequence[Any], int], Any] | None]"
_find_operator: FindOperator | None = None


def use_operators(find: FindOperator) -> None:
    """The PyTorch host calls this when it is imported."""
    global _find_operator
    _find_operator = find


def is_intercepted(inputs: Sequence[object]) -> bool:
    """Whether what PyTorch computes from these now may be a tracer's value, and not a real one."""
    return "torch" in map(library_of, inputs) and bool(torch_calls().why_operator_is_needed(inputs))


def through_operator(plugin: Plugin, inputs: Sequence[object], tactic: int) -> Any:
    """The call's results, or None if it may bypass PyTorch's dispatcher."""
    reason = torch_calls().why_operator_is_needed(inputs)
    if not reason and not torch_calls().is_operator_preferred(inputs):
        return None
    if call := _find_operator and _find_operator(plugin):
        return call(inputs, tactic)
    if not reason:
        return None
    remedy = (
        "Only a plugin of the creator that the registry has under its name can be an operator"
        if _find_operator
        else "Import ferrule.torch first, and the call goes through the plugin's operator"
    )
    raise ArgumentError(
        f"PyTorch cannot see a direct call of {plugin.creator.name}, and {reason}. {remedy}"
    )


def divert(alive: Callable[[], Plugin | None], wanted: int, *arguments: Any) -> Any:
    """Takes over from `call_plugin` of native/direct_call.cpp, with the same arguments."""
    plugin, tactic, inputs = alive(), arguments[0], arguments[4:]
    assert plugin
    results = through_operator(plugin, inputs, tactic)
    if results is None:
        torch_calls().refuse_tangents(plugin.creator.name, inputs)
        results = plugin._host_call(*arguments)
        written = results if isinstance(results, tuple) else [results]
        torch_calls().record_dependence(plugin.creator.name, inputs, written)
    if not isinstance(results, tuple):
        return results
    return tuple(each if wanted >> index & 1 else None for index, each in enumerate(results))
