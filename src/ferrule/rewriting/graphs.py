"""Finding one's way in an ONNX graph and the graphs inside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import MutableSequence
from typing import Any, TypeVar

import onnx

from ferrule.errors import FileError
from ferrule.onnx_files.models import all_graphs, is_standard
from ferrule.onnx_files.tensors import text

_Item = TypeVar("_Item")


def count_uses(graph: onnx.GraphProto) -> Counter[str]:
    uses: Counter[str] = Counter()
    for each in all_graphs(graph):
        uses.update(name for node in each.node for name in node.input)
        uses.update(value.name for value in each.output)
    return uses


def attribute(node: onnx.NodeProto, name: str, default: _Item) -> _Item:
    for each in node.attribute:
        if each.name == name:
            kinds = {int: each.INT, float: each.FLOAT, list: each.INTS, bytes: each.STRING}
            if each.type != kinds[type(default)]:
                raise FileError(f"the attribute {name!r} must be of type {type(default).__name__}")
            value: _Item = onnx.helper.get_attribute_value(each)
            return value
    return default


def input_at(node: onnx.NodeProto, position: int) -> str:
    return text(node.input[position]) if position < len(node.input) else ""


def remove_named(items: MutableSequence[Any], names: set[str]) -> None:
    for position in reversed(range(len(items))):
        if items[position].name in names:
            del items[position]


class Scope:
    """A graph, with the names that it can see."""

    def __init__(self, graph: onnx.GraphProto, outer: Scope | None, ir_version: int) -> None:
        self.graph, self._outer = graph, outer
        self._sources: dict[str, onnx.NodeProto | onnx.TensorProto | None] = {
            name: node for node in graph.node for name in node.output
        }
        self._sources |= {value.name: None for value in graph.input}
        # From IR version 4, an initializer that is also an input is only that input's default.
        self.defaults = (
            {t.name for t in graph.initializer if t.name in self._sources}
            if ir_version >= 4
            else set()
        )
        self._sources |= {t.name: t for t in graph.initializer if t.name not in self.defaults}

    def source(self, name: str) -> onnx.NodeProto | onnx.TensorProto | None:
        """The constant or the node that gives a name its value."""
        if name not in self._sources:
            return self._outer.source(name) if self._outer else None
        found = self._sources[name]
        if isinstance(found, onnx.NodeProto) and is_standard(found, "Constant"):
            return next((each.t for each in found.attribute if each.name == "value"), found)
        return found


class Names:
    """Makes names that nothing in a model has."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken: set[str] = set()
        for each in all_graphs(graph):
            self._taken.update(item.name for item in (*each.input, *each.initializer, *each.node))
            self._taken.update(name for node in each.node for name in node.output)

    def fresh(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name


def remove_unused(graph: onnx.GraphProto, candidates: set[str]) -> None:
    """Removes the constants and nodes behind those of the names that nothing reads any more."""
    while True:
        uses = count_uses(graph)
        unused = {name for name in candidates if not uses[name]}
        if not unused:
            return
        candidates = candidates - unused
        for each in all_graphs(graph):
            constants = unused & {tensor.name for tensor in each.initializer}
            remove_named(each.initializer, constants)
            remove_named(each.input, constants)
            remove_named(each.value_info, unused)
            for position in reversed(range(len(each.node))):
                if each.node[position].output and unused.issuperset(each.node[position].output):
                    del each.node[position]
