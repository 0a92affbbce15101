"""The `wgmma` groups that have been started and not yet waited for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from ferrule import lang as T
from ferrule.tile.gpu.registers import Registers
from ferrule.tile.program.formulas import Variable
from ferrule.tile.program.operations import Definition, Operation, Product


@dataclass
class _Started:
    product: Product
    sums: Registers
    # What is to be done when it has ended, each with its owner.
    then: list[tuple[object, Callable[[], None]]] = field(default_factory=list)

    @property
    def factors(self) -> tuple[Variable, Variable]:
        return self.product.a.variable, self.product.b.variable

    def delays(self, later: Product) -> bool:
        """Whether a product that adds to its own sums has to wait for this one."""
        # Tensor cores keep the order of instructions on the same sums, if their shapes are alike.
        forms = {(x.b.variable.dtype, x.b.axes) for x in (self.product, later)}
        is_unordered = later.target is self.product.target and len(forms) > 1
        return is_unordered or later.target in self.factors


class InFlight:
    """A product runs on until something needs its sums, so the work in between overlaps it."""

    def __init__(self) -> None:
        self._started: list[_Started] = []

    def add(self, product: Product, sums: Registers) -> None:
        self._started.append(_Started(product, sums))

    def _finish_last(self, is_needed: Callable[[_Started], bool]) -> None:
        """Groups end in order, so this finishes those before it too."""
        count = max((i + 1 for i, x in enumerate(self._started) if is_needed(x)), default=0)
        if not count:
            return
        count = max(count, len(self._started) - 7)  # The instruction's limit.
        ended, self._started = self._started[:count], self._started[count:]
        T.ptx.wgmma.wait_group.sync.aligned(len(self._started))
        running = [x.sums for x in self._started]
        for sums in dict.fromkeys(x.sums for x in ended if x.sums not in running):
            sums.pin()
        for started in ended:
            for _, action in started.then:
                action()

    def finish_all(self) -> None:
        self._finish_last(lambda _: True)

    def finish_for(self, operations: Collection[Operation]) -> None:
        """Wait for those whose sums these touch, or whose factors they overwrite."""
        read, written = set[Variable](), set[Variable]()
        for operation in operations:
            if isinstance(operation, Product) and operation.accumulates:
                read |= {operation.a.variable, operation.b.variable}
                self._finish_last(partial(_Started.delays, later=operation))
                continue
            read |= {x.variable for x in operation.reads()}
            written |= {operation.target} if isinstance(operation, Definition) else set()
        self._finish_last(
            lambda x: x.product.target in read | written or not written.isdisjoint(x.factors)
        )

    def after(
        self, factors: Collection[Variable], owner: object, action: Callable[[], None]
    ) -> None:
        """Do something once no product reads these factors, but not before the owner's others."""
        for started in reversed(self._started):
            is_awaited = any(own is owner for own, _ in started.then)
            if is_awaited or any(x in factors for x in started.factors):
                started.then.append((owner, action))
                return
        action()

    def limit(self, owner: object, most: int) -> None:
        """Wait until at most so many of an owner's actions are still to be done."""
        waiting = [x for x in self._started for own, _ in x.then if own is owner]
        excess = waiting[: max(len(waiting) - most, 0)]
        self._finish_last(lambda x: any(x is other for other in excess))

    def take(self) -> list[Registers]:
        """Forget them all, for a caller that sees to the waits itself. Gives their sums."""
        started, self._started = self._started, []
        return [x.sums for x in started]

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """For an inner block, which ends with only the outer ones still running."""
        outer, self._started = self._started, []
        yield
        self.finish_all()
        self._started = outer
