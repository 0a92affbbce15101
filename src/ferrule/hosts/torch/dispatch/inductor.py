"""Keeps a prepared array from going stale in code that Inductor generates.

An operator tells arrays apart by their memory and their count of writes. Inductor refills its own
buffers and writes to the graph's inputs without counting, and its views have no count at all.
Everything used here is private to PyTorch, and is imported late because that takes seconds.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph, Node

from ferrule.errors import ToolchainError

aten = torch.ops.aten
_written: WeakKeyDictionary[Graph, set[int]] = WeakKeyDictionary()


def lower_with_arrays(overload: Any, arrays: Collection[int]) -> None:
    """For the fake kernel, which runs before Inductor lowers a call. `arrays` are positions."""
    try:
        from torch._inductor.virtualized import V

        if lowering := sys.modules.get("torch._inductor.lowering"):
            lowering.make_fallback(overload, lowering.require_contiguous_strides, warn=False)
            lowering.lowerings[overload] = _lowering(overload, lowering.lowerings[overload], arrays)
        elif getattr(V.current_node, "target", None) is overload:
            raise ImportError("its lowerings have moved")
    except (ImportError, AttributeError) as error:
        raise ToolchainError(
            f"Ferrule cannot keep the Inductor of PyTorch {torch.__version__} from reusing the "
            f"memory of the constant arrays of {overload}, and its results could be stale "
            f"({error}). Upgrade Ferrule, or use an earlier PyTorch"
        ) from error


def _lowering(
    overload: Any, call: Callable[..., Any], arrays: Collection[int]
) -> Callable[..., Any]:
    from torch._inductor.virtualized import V

    names = [argument.name for argument in overload._schema.arguments]

    def lower(*given: Any, **named: Any) -> Any:
        node, listed = V.graph.current_node, list(given)
        for position in arrays:
            if position < len(given) and given[position] is not None:
                listed[position] = _recognizable(given[position], node.args[position])
            elif named.get(name := names[position]) is not None:
                named[name] = _recognizable(named[name], node.kwargs[name])
        return call(*listed, **named)

    return lower


def _recognizable(array: Any, source: Node) -> Any:
    """The array in memory that is filled only once, or in a tensor that counts its writes."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    root, *views = _views(source)
    # Inductor leaves a view of another element size to PyTorch, but not the views before it.
    has_lost_count = any(
        after.target is aten.view.dtype
        and before.meta["val"].itemsize != after.meta["val"].itemsize
        for before, after in itertools.pairwise(views)
    )
    if is_copied := has_lost_count or _storage(source) in _written_in(source.graph):
        array = ir.ExternKernel.copy_input(array)
    array = ir.ExternKernel.require_contiguous_strides(ir.ExternKernel.realize_input(array))
    V.graph.never_reuse_buffers.add(array.get_name())
    if root.op == "placeholder" and not is_copied and isinstance(array, ir.ReinterpretView):
        return _counting_view(array)
    return array


def _counting_view(view: Any) -> Any:
    """The same elements, in a flat view that PyTorch itself makes at run time."""
    from torch._inductor.ir import TensorBox
    from torch._inductor.lowering import fallback_handler

    def run(operator: Any, *arguments: object) -> Any:
        return fallback_handler(operator, add_to_fallback_set=False)(*arguments)

    start = view.layout.offset
    flat = run(aten.as_strided.default, TensorBox(view.data), [start + view.get_numel()], [1])
    if start != 0:
        flat = run(aten.slice.Tensor, flat, 0, start)
    return flat if flat.get_dtype() == view.dtype else run(aten.view.dtype, flat, view.dtype)


def _views(node: Node) -> list[Node]:
    """The node that owns this one's memory, and then each view on the way here."""
    parent = node.args[0] if node.args else None
    if isinstance(parent, Node) and _storage(parent) == _storage(node):
        return [*_views(parent), node]
    return [node]


def _storage(node: Node) -> int:
    """A number for the node's memory. The pieces of a split share theirs."""
    value = node.meta.get("val")
    first = value[0] if isinstance(value, list) and value else value
    is_dense = isinstance(first, torch.Tensor) and first.layout is torch.strided
    return first.untyped_storage()._cdata if is_dense else id(node)


def _written_in(graph: Graph) -> set[int]:
    """The storages that the graph changes in place."""
    from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation

    if graph not in _written:
        nodes: list[Node] = []
        for node in graph.nodes:
            if node.target is triton_kernel_wrapper_mutation:
                nodes += node.all_input_nodes
            elif (schema := getattr(node.target, "_schema", None)) and schema.is_mutable:
                for each, value in torch._library.utils.zip_schema(schema, node.args, node.kwargs):
                    if each.alias_info and each.alias_info.is_write:
                        torch.fx.map_arg(value, nodes.append)
                if any(each.alias_info for each in schema.returns):
                    nodes.append(node)  # It may still be described as the copy that it once made.
        _written[graph] = set(map(_storage, nodes))
    return _written[graph]
