"""Writes definitions and variants as the 64-bit words that `native/definition.cpp` reads."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.rules.formulas import Decision, Message, Op, Output, ShapeSlice, Slot, Term

Item = TypeVar("Item")


class Words:
    def __init__(self) -> None:
        self.data = bytearray()

    def numbers(self, *numbers: int) -> None:
        self.data += struct.pack(f"<{len(numbers)}q", *numbers)

    def text(self, text: str | bytes) -> None:
        raw = text.encode(errors="replace") if isinstance(text, str) else text
        self.numbers(len(raw))
        self.data += raw + bytes(-len(raw) % 8)

    def each(self, items: Collection[Item], write: Callable[[Item], object]) -> None:
        self.numbers(len(items))
        for item in items:
            write(item)

    def formula(self, roots: Iterable[Term], size_outputs: Sequence[int] = ()) -> dict[Term, int]:
        """Write the terms, the last root last, and return the position of each."""
        table = _NodeTable(size_outputs)
        for root in roots:
            if table.position(root) != len(table.nodes) - 1:
                table.nodes.append(table.nodes[table.positions[root]])
        self.each(table.nodes, lambda node: self.numbers(*node))

        def part(item: str | Term | Slot) -> None:
            if isinstance(item, str):
                self.numbers(0, 0)
            else:
                self.numbers(
                    *((2, item.number) if isinstance(item, Slot) else (1, table.positions[item]))
                )
            self.text(item if isinstance(item, str) else "")

        self.each(table.messages, lambda message: self.each(message, part))
        return table.positions

    def decision(self, decision: Decision) -> None:
        outputs = decision.outputs or ()
        last = (
            [decision.subject] if decision.subject else [t for out in outputs for t in _terms(out)]
        )
        positions = self.formula((*decision.requirements, *last), decision.size_outputs)
        self.each(decision.cases, self.numbers)
        self.each(decision.branches, self.decision)

        def axes(part: Term | ShapeSlice) -> None:
            if isinstance(part, Term):
                self.numbers(-1, positions[part], 0)
            else:
                self.numbers(part.slot, positions[part.start], positions[part.stop])

        def output(written: Output) -> None:
            bounds = (positions[t] if t else -1 for t in (written.upper, written.optimum))
            self.numbers(TYPE_CODES[written.dtype], *bounds)
            self.each(written.shape, axes)

        self.each(outputs, output)


def _terms(output: Output) -> list[Term]:
    parts = [
        x for part in output.shape for x in (part if isinstance(part, ShapeSlice) else (part,))
    ]
    return [part for part in (*parts, output.upper, output.optimum) if isinstance(part, Term)]


class _NodeTable:
    def __init__(self, size_outputs: Sequence[int]) -> None:
        self.nodes: list[tuple[int, ...]] = []
        self.messages: list[Message] = []
        self.positions: dict[Term, int] = {}
        self._size_outputs = size_outputs

    def position(self, root: Term) -> int:
        pending = [root]  # Not recursive, since a long sum is a deep tree.
        while pending:
            missing = [part for part in _parts(pending[-1]) if part not in self.positions]
            if missing:
                pending += reversed(missing)
            elif (ready := pending.pop()) not in self.positions:
                self._append(ready)
        return self.positions[root]

    def _append(self, node: Term) -> None:
        numbers = []
        for operand in node.operands:
            if isinstance(operand, tuple):
                numbers.append(len(self.messages))
                self.messages.append(operand)
            else:
                numbers.append(self.positions[operand] if isinstance(operand, Term) else operand)
        if node.op is Op.SIZE:
            numbers[0] = self._size_outputs[numbers[0]]
        self.positions[node] = len(self.nodes)
        self.nodes.append((node.op, *numbers, 0, 0, 0)[:4])


def _parts(node: Term) -> list[Term]:
    flat = (
        x
        for operand in node.operands
        for x in (operand if isinstance(operand, tuple) else (operand,))
    )
    return [part for part in flat if isinstance(part, Term)]
