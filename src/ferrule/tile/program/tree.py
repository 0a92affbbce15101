"""The statements of a tile kernel as a tree, which says where each one stands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ferrule import lang as T
from ferrule.errors import KernelError
from ferrule.ir import visit
from ferrule.ir.nodes import Block, Body, Expr, For, If, Jump, Stmt, While
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Value
from ferrule.tile.program.formulas import Variable
from ferrule.tile.program.operations import Definition, Operation, Reduce, operation_of


@dataclass(eq=False)
class Node:
    statement: Stmt
    operation: Operation | None
    parent: Node | None
    siblings: list[Node]
    blocks: list[list[Node]] = field(default_factory=list)
    # Its place in program order, and that of the last node inside it.
    start: int = 0
    end: int = 0

    def __contains__(self, other: Node) -> bool:
        return self.start <= other.start <= self.end

    @property
    def is_loop(self) -> bool:
        return isinstance(self.statement, For | While)

    @property
    def is_in_loop(self) -> bool:
        return any(outer.is_loop for outer in self.ancestors())

    @property
    def is_counted(self) -> bool:
        """Whether it is a `for`, and no jump cuts a turn of it short."""
        return isinstance(self.statement, For) and not any(x.may_escape for x in self.blocks[0])

    def count_turns(self) -> Value:
        header = self.statement
        assert isinstance(header, For)
        distance = T.int64(Value(header.stop)) - T.int64(Value(header.start))
        return T.int32(T.min(T.max(T.ceildiv(distance, Value(header.step)), 0), 1 << 30))

    def ancestors(self) -> Iterator[Node]:
        """From the innermost."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def walk(self) -> Iterator[Node]:
        yield self
        for block in self.blocks:
            for node in block:
                yield from node.walk()

    def operations(self) -> list[Operation]:
        """Its own, or those inside it."""
        return [node.operation for node in self.walk() if node.operation]

    def beside(self, other: Node) -> Node:
        """The sibling of `other` that is this node or holds it."""
        for node in (self, *self.ancestors()):
            if node.siblings is other.siblings:
                return node
        raise KernelError(
            self.statement.span,
            f"this uses a tile from line {other.statement.span.line}, whose block has ended",
            "give a variable a first value before that block",
        )

    def excludes(self, other: Node) -> bool:
        """Whether the two are in different arms of an `if` that a tile meets only once."""
        for inner in (self, *self.ancestors()):
            if (branch := inner.parent) and other in branch and other is not branch:
                is_once = isinstance(branch.statement, If) and not branch.is_in_loop
                return is_once and not any(other in x for x in inner.siblings)
        return False

    def expressions(self) -> Iterable[Expr]:
        """Every part of its own scalar code."""
        if self.operation:
            return self.operation.scalars()
        return visit.subexpressions(*visit.expressions(self.statement))

    @property
    def jump_target(self) -> Node | None:
        """The loop or block that a jump leaves or repeats. None if it ends the thread."""
        assert isinstance(self.statement, Jump)
        for node in self.ancestors():
            if isinstance(node.statement, Block) and node.statement.label is self.statement.to:
                return node
            if node.is_loop and self.statement.to in ("break", "continue"):
                return node
        return None

    @property
    def may_escape(self) -> bool:
        """Whether a jump inside it can skip the statement that follows it."""
        targets = (x.jump_target for x in self.walk() if isinstance(x.statement, Jump))
        return any(target is None or target not in self for target in targets)

    def emit(self, emit_block: Callable[[list[Node]], None]) -> None:
        """Emit a statement that is no tile operation, around new contents for its blocks."""
        builder, bodies = current(), []
        for block in self.blocks:
            with builder.nested("loop" if self.is_loop else "branch") as frame:
                emit_block(block)
            bodies.append(frame.body)
        builder.frame.statements.append(visit.map_bodies(self.statement, lambda _: bodies.pop(0)))


class Program:
    def __init__(self, body: Body) -> None:
        self.body = _nodes(body, None)
        self.index()
        for variable, readers in self.readers.items():
            if not self.writers.get(variable):
                raise KernelError(
                    readers[0].statement.span,
                    "this uses a tile from another kernel",
                    "store it to a buffer there, and load it here",
                )
            self.lifetime(variable)  # It refuses a use outside the variable's block.

    def index(self) -> None:
        """Find again where everything stands, after a change."""
        self.nodes = [node for top in self.body for node in top.walk()]
        self.steps = [(node, node.operation) for node in self.nodes if node.operation]
        self.writers: defaultdict[Variable, list[Node]] = defaultdict(list)
        self.readers: defaultdict[Variable, list[Node]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            node.start = node.end = position
            for outer in node.ancestors():
                outer.end = position
        for node, operation in self.steps:
            if isinstance(operation, Definition):
                self.writers[operation.target].append(node)
            for variable in dict.fromkeys(read.variable for read in operation.reads()):
                self.readers[variable].append(node)

    @property
    def reduces(self) -> bool:
        return any(isinstance(operation, Reduce) for _, operation in self.steps)

    def remove(self, node: Node) -> None:
        node.siblings.remove(node)
        self.index()

    def only_writer(self, variable: Variable) -> Node | None:
        writers = self.writers[variable]
        return writers[0] if len(writers) == 1 else None

    def lifetime(self, variable: Variable) -> tuple[int, int]:
        """From its first write to the end of the last statement there that uses it."""
        first = self.writers[variable][0]
        uses = (*self.writers[variable], *self.readers[variable])
        return first.start, max(use.beside(first).end for use in uses)


def _nodes(body: Body, parent: Node | None) -> list[Node]:
    block: list[Node] = []
    for stmt in body:
        block.append(node := Node(stmt, operation_of(stmt), parent, block))
        node.blocks = [_nodes(inner, node) for inner in visit.bodies(stmt)]
    return block
