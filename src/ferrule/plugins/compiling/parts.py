"""A variadic input as compiled code sees it: any number of parts, in consecutive slots."""

from __future__ import annotations

from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Call, Const, Expr, Var
from ferrule.ir.types import INT32, INT64, DType, PartTableType, Pointer, Type
from ferrule.lang.core import values
from ferrule.lang.core.context import current, error
from ferrule.lang.core.sequences import RunTimeSequence
from ferrule.lang.core.values import Value
from ferrule.plugins.compiling.host_values import PluginTensor
from ferrule.runtime import abi

_TABLE = PartTableType(INT64, "global")


class Part(PluginTensor):
    """One part. If a thread chose it, its facts come from tables that the launch passes."""

    def __init__(self, first: PluginTensor, index: Expr) -> None:
        self.name, self.slot, self.rank = first.name, first.slot, first.rank
        self._first = first
        self._index = current().share(build.cast(index, INT32), "part")
        self._is_in_tables = current().kernel_frame is not None and not isinstance(index, Const)

    @property
    def element(self) -> DType:
        return self._first.element

    @element.setter
    def element(self, _: DType) -> None:
        raise error("the type of a tensor cannot be set")

    def ask(self, op: Intrinsic, *args: int | Expr, result: Type = INT64) -> Expr:
        common = self._first.ask(op, *args, result=result)
        assert isinstance(common, Call)
        if op in (host.SLOT_RANK, host.SLOT_TYPE):
            return common
        if self._is_in_tables:
            table = Call(host.PART_TABLES[op], common.args, _TABLE)
            lookup = host.TABLE_POINTER if isinstance(result, Pointer) else host.TABLE_NUMBER
            return Call(lookup, (table, self._index), result)
        if op is host.SLOT_DATA:
            return Call(host.PART_DATA, (*common.args, self._index), result)
        slot = Value(self._index) + self.slot
        return Call(op, (slot.expr, *common.args[1:]), result)

    def variable(self, name: str, fact: Expr) -> Var:
        return current().let(name, fact)


class Parts(RunTimeSequence):
    """All the parts, or all but some at either end."""

    def __init__(self, first: PluginTensor, skipped: int = 0, dropped: int = 0) -> None:
        self._first, self._skipped, self._dropped = first, skipped, dropped
        count = Value(Call(host.PART_COUNT, (), INT32))
        if left_out := skipped + dropped:
            count = values.choose(count > left_out, count - left_out, 0)
        super().__init__(first.name, count, lambda index: Part(first, (index + skipped).expr))

    def __getitem__(self, key: object) -> object:
        if isinstance(key, slice):
            return self._slice(key)
        builder = current()
        given = Value(builder.share(values.as_integer(key, "an index"), "part"))
        known, most = build.known_int(given.expr), abi.MAX_TENSORS - self._first.slot
        if known is not None and not -most <= known < most - self._skipped:
            raise error(f"`{self.name}` has at most {most} tensors, so it has no index {known}")
        index = wide = given.astype("int64")
        if not given.dtype.startswith("uint"):
            from_start = values.choose(wide < 0, wide + self.length, wide)
            index = Value(builder.share(from_start.expr, "part"))
        if known not in (0, -1) or self._skipped + self._dropped:
            exists = ((index >= 0) & (index < self.length)).expr
            if builder.kernel_frame is None:
                count = self.length.expr
                message = (
                    f"`{self.name}` has ",
                    count,
                    " tensors, so it has no index ",
                    given.expr,
                )
                builder.require(exists, "argument", *message)
            else:
                builder.require(exists, "assert", f"`{self.name}` has no tensor at this index")
        return self.item(index)

    def _slice(self, key: slice) -> Parts:
        start = 0 if key.start is None else values.as_constant(key.start, "the start of this slice")
        stop = None if key.stop is None else values.as_constant(key.stop, "the end of this slice")
        if key.step is not None or start < 0 or (stop is not None and stop >= 0):
            raise error(
                f"a slice of `{self.name}` can only leave out some at either end, as [1:-1] does",
                "loop over a range, and index it",
            )
        return Parts(self._first, self._skipped + start, self._dropped - (stop or 0))
