"""Walks a kernel: follows its control flow, and hands every other operation to its translation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ferrule.foreign.triton.cpu import arithmetic, debugging, libdevice, reductions, shapes
from ferrule.foreign.triton.cpu.arithmetic import like, same, select
from ferrule.foreign.triton.cpu.atomics import Atomics
from ferrule.foreign.triton.cpu.memory import Memory
from ferrule.foreign.triton.cpu.pointers import Pointers
from ferrule.foreign.triton.cpu.tensors import (
    CHEAP,
    Storage,
    Tensor,
    assign_together,
    mapped,
    settled,
    uniform,
)
from ferrule.foreign.triton.cpu.ttir import Block, Operation, Region, Ssa, refusal
from ferrule.ir import build, nodes
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Call, Expr, For, Jump, Label, Var, While
from ferrule.ir.types import INT32
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Value
from ferrule.tile.emit import otherwise, when

# One thread runs a whole program, and launches on the CPU do not overlap.
_NEEDLESS = (
    "gpu.barrier",
    "ttg.barrier",
    "tt.grid_dependency_wait",
    "tt.grid_dependency_launch_dependents",
)
# How Triton 3.6 writes the last two.
_NEEDLESS_ASSEMBLY = ('"griddepcontrol.wait; //', '"griddepcontrol.launch_dependents; //')
_SPELLINGS = {"tt.elementwise_inline_asm": "inline assembly", "tt.dot_scaled": "tl.dot_scaled"}
_WITH_FUNCTION = {
    "tt.reduce": reductions.reduce,
    "tt.scan": reductions.scan,
    "tt.map_elementwise": reductions.map_elements,
}


class Translation:
    def __init__(self, pointers: Pointers, grid: Sequence[Expr]) -> None:
        self._pointers = pointers
        self._tensors: dict[Ssa, Tensor] = {}
        memory, atomics = Memory(pointers), Atomics(pointers)
        program = [Call(op, (), INT32) for op in threads.BLOCK_INDEX]
        self._operations: dict[str, Callable[..., list[Tensor]]] = {
            **shapes.OPERATIONS,
            **dict.fromkeys(_NEEDLESS, lambda _: []),
            "arith.constant": lambda x: [uniform(x.results[0].type.shape, arithmetic.constant(x))],
            "ub.poison": _anything,
            "tt.get_program_id": lambda x: [uniform((), program[x.integer("axis")])],
            "tt.get_num_programs": lambda x: [uniform((), grid[x.integer("axis")])],
            "tt.addptr": pointers.advance,
            "tt.int_to_ptr": pointers.from_address,
            "tt.ptr_to_int": pointers.to_address,
            "tt.load": memory.load,
            "tt.store": memory.store,
            "tt.atomic_load": atomics.load,
            "tt.atomic_store": atomics.store,
            "tt.atomic_rmw": atomics.update,
            "tt.atomic_cas": atomics.compare_and_swap,
            "tt.atomic_poll": atomics.poll,
            "tt.dot": reductions.dot,
            "tt.histogram": reductions.histogram,
            "tt.assert": debugging.require,
            "llvm.intr.assume": debugging.require,
            "tt.print": partial(debugging.print_, program),
            "tt.call": lambda x, *arguments: self.region(x.regions[0], arguments),
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
        }

    def region(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Gives the values with which it ends."""
        if len(region) == 1:
            return self._block(region[0], arguments)
        return _Branches(region, self._block).emit(arguments)

    def _block(self, block: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Gives the operands of the last operation, which says where to go next."""
        builder = current()
        self._tensors.update(zip(block.arguments, arguments, strict=True))
        for operation in block.operations[:-1]:
            builder.span = operation.span
            results = self._operation(operation, [self._tensors[x] for x in operation.operands])
            for value, tensor in zip(operation.results, results, strict=True):
                self._tensors[value] = settled(tensor, value.name, is_reused=_is_reused(value))
        return [self._tensors[x] for x in block.operations[-1].operands]

    def _operation(self, operation: Operation, operands: list[Tensor]) -> list[Tensor]:
        name = operation.name
        if name == "tt.load" and operation.attributes["isVolatile"] == "true":
            name = "tt.atomic_load"
        if operation.attributes.get("asm_string", "").startswith(_NEEDLESS_ASSEMBLY):
            return _anything(operation)
        if name in self._operations:
            return self._operations[name](operation, *operands)
        if name in _WITH_FUNCTION:
            return _WITH_FUNCTION[name](operation, partial(self._apply, operation), *operands)
        if name == "tt.bitcast" and operation.results[0].type.pointee:
            return self._pointers.retype(operation, *operands)
        source = libdevice if name == "tt.extern_elementwise" else arithmetic
        if function := source.function_of(operation):
            cost = 1 if arithmetic.is_cheap(operation) else CHEAP + 1
            return [mapped(operation.results[0].type.dtype, function, *operands, cost=cost)]
        raise refusal(operation.span, _SPELLINGS.get(name, f"Triton's operation `{name}`"))

    def _apply(self, operation: Operation, elements: Sequence[Expr]) -> list[Expr]:
        results = self.region(operation.regions[0], [uniform((), x) for x in elements])
        current().span = operation.span
        return [result.scalar for result in results]

    def _if(self, operation: Operation, condition: Tensor) -> list[Tensor]:
        results = _storage(operation.results)
        for arm, region in zip(
            (when(Value(condition.scalar)), otherwise()), operation.regions, strict=True
        ):
            with arm:
                assign_together(results, self.region(region, []) if region else [])
        return [result.read() for result in results]

    def _for(
        self, operation: Operation, start: Tensor, stop: Tensor, step: Tensor, *initial: Tensor
    ) -> list[Tensor]:
        builder, (body,) = current(), operation.regions[0]
        counter, *arguments = body.arguments
        # Pointers and indices that all move by the same amount need only that amount carried.
        moves = [
            _uniform_moves(argument, last)
            for argument, last in zip(arguments, body.operations[-1].operands, strict=True)
        ]
        carried = [
            Storage(argument.name, () if moved else tensor.shape, tensor.dtype)
            for argument, tensor, moved in zip(arguments, initial, moves, strict=True)
        ]
        for storage, tensor, moved in zip(carried, initial, moves, strict=True):
            if not moved:
                storage.assign(tensor)

        def state() -> list[Tensor]:
            return [
                mapped(x.dtype, partial(same, ops.ADD), first, x.read()) if moved else x.read()
                for x, first, moved in zip(carried, initial, moves, strict=True)
            ]

        index = Var(counter.name, start.dtype)
        # The loop only counts upward, unlike Python's range.
        is_upward = build.binary(ops.GREATER, step.scalar, like(0, step.scalar))
        end = builder.share(select(is_upward, stop.scalar, start.scalar))
        with builder.nested("loop") as frame:
            following = self._block(body, [uniform((), index), *state()])
            following = [
                self._moved_on(storage, moved) if moved else tensor
                for storage, tensor, moved in zip(carried, following, moves, strict=True)
            ]
            assign_together(carried, following)
        builder.emit(For(index, start.scalar, end, step.scalar, None, frame.body, operation.span))
        return state()

    def _moved_on(self, distance: Storage, moves: list[tuple[Operation, Ssa]]) -> Tensor:
        total = distance.read().scalar
        for operation, amount in moves:
            step = self._tensors[amount].formula(())
            is_pointer = operation.name == "tt.addptr"
            total = same(ops.ADD, total, self._pointers.distance(step) if is_pointer else step)
        return uniform((), total)

    def _while(self, operation: Operation, *initial: Tensor) -> list[Tensor]:
        builder, (test, body) = current(), operation.regions
        # The checker must see these change, or it would take the loop for a deadlock.
        carried = _storage(test[0].arguments, is_checked=True)
        results = _storage(operation.results)
        assign_together(carried, initial)
        with builder.nested("loop") as frame:
            goes_on, *passed = self.region(test, [storage.read() for storage in carried])
            with when(Value(build.negation(goes_on.scalar))):
                assign_together(results, passed)
                builder.emit(Jump("break", operation.span))
            assign_together(carried, self.region(body, passed))
        builder.emit(While(build.TRUE, frame.body, operation.span))
        return [result.read() for result in results]


def _anything(operation: Operation) -> list[Tensor]:
    shape, dtype, _ = operation.results[0].type
    return [uniform(shape, build.const(0, dtype))]


def _storage(values: Sequence[Ssa], *, is_checked: bool = False) -> list[Storage]:
    return [Storage(x.name, x.type.shape, x.type.dtype, is_checked=is_checked) for x in values]


def _is_reused(value: Ssa) -> bool:
    return len(value.users) > 1 or any(
        user.block is not value.block or user.name in (*shapes.REPEATING, "scf.for")
        for user in value.users
    )


def _uniform_moves(first: Ssa, last: Ssa) -> list[tuple[Operation, Ssa]]:
    """The sums that lead from one tensor to another, if each adds one number to all elements."""
    moves = []
    while last is not first:
        step = last.source
        if not last.type.shape or last.type.dtype.is_bool:
            return []
        if step is None or step.name not in ("tt.addptr", "arith.addi"):
            return []
        last, amount = step.operands
        if amount.source is None or amount.source.name not in ("tt.splat", "arith.constant"):
            return []
        moves.append((step, amount))
    return moves


class _Branches:
    """A function with an early `return`, whose blocks jump forward to one another.

    Each block is emitted inside the last one that every path to it passes, whose values it may use.
    """

    def __init__(
        self, region: Region, emit_block: Callable[[Block, Sequence[Tensor]], list[Tensor]]
    ) -> None:
        self._emit_block = emit_block
        self._order: list[Block] = []
        self._sort(region[0])
        ends = [block.operations[-1] for block in self._order]
        arrivals = Counter(target for end in ends for target in end.successors)
        dominators = {region[0]: [region[0]]}
        for block in self._order:
            for target in block.operations[-1].successors:
                known = dominators.get(target, [*dominators[block], target])
                dominators[target] = [x for x in known if x in dominators[block] or x is target]
        self._owners = {x: dominators[x][-2] for x in self._order if arrivals[x] > 1}
        self._joins: dict[Block, tuple[Label, list[Storage]]] = {}
        self._end = Label("end")
        self._results = _storage(next(end.operands for end in ends if not end.successors))

    def _sort(self, block: Block) -> None:
        if block not in self._order:
            for target in block.operations[-1].successors:
                self._sort(target)
            self._order.insert(0, block)

    def emit(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._leavable(self._end, partial(self._enter, self._order[0], arguments))
        return [result.read() for result in self._results]

    def _leavable(self, label: Label, emit: Callable[[], None]) -> None:
        builder = current()
        with builder.nested("branch") as frame:
            emit()
        builder.emit(nodes.Block(label, frame.body, builder.span))

    def _enter(self, block: Block, arguments: Sequence[Tensor]) -> None:
        operands = self._emit_block(block, arguments)
        joins = [join for join, owner in self._owners.items() if owner is block]
        self._joins |= {join: (Label("join"), _storage(join.arguments)) for join in joins}
        self._leave(block.operations[-1], operands, joins)

    def _leave(self, end: Operation, operands: list[Tensor], joins: list[Block]) -> None:
        if joins:
            label, passed = self._joins[joins[-1]]
            self._leavable(label, partial(self._leave, end, operands, joins[:-1]))
            self._enter(joins[-1], [storage.read() for storage in passed])
        elif end.name == "cf.cond_br":
            split = 1 + len(end.successors[0].arguments)
            with when(Value(operands[0].scalar)):
                self._go(end.successors[0], operands[1:split])
            with otherwise():
                self._go(end.successors[1], operands[split:])
        elif end.name == "cf.br":
            self._go(end.successors[0], operands)
        elif end.successors:
            raise refusal(end.span, f"Triton's operation `{end.name}`")
        else:
            self._jump(self._end, self._results, operands)

    def _go(self, block: Block, operands: list[Tensor]) -> None:
        if block in self._joins:
            self._jump(*self._joins[block], operands)
        else:
            self._enter(block, operands)

    def _jump(self, label: Label, targets: list[Storage], operands: list[Tensor]) -> None:
        assign_together(targets, operands)
        # `emit` would prepare for Python names that a jump leaves unbound, and there are none.
        current().frame.statements.append(Jump(label, current().span))
