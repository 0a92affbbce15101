"""What the forms of assignment mean."""

from __future__ import annotations

import ast
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Call, Load, Var
from ferrule.ir.types import DType, Pointer
from ferrule.lang.builtins import allocation
from ferrule.lang.builtins.tvm_tensor_maps import UnfilledMap
from ferrule.lang.core import promotion, values
from ferrule.lang.core.annotations import HandleType, LetType
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import error
from ferrule.lang.core.extensions import Aggregate, AggregateVariable
from ferrule.lang.core.values import LocalArray, TypeName, Value
from ferrule.lang.parser.expressions import OPERATORS, Evaluator, operate
from ferrule.lang.parser.source import Binding

_PYTHON_TYPES = {int: "int32", float: "float32", bool: "bool"}

_IN_PLACE = {op: f"__i{function.__name__.rstrip('_')}__" for op, function in OPERATORS.items()}


def is_scalar_reference(value: object) -> bool:
    return isinstance(value, Value) and value.is_reference and value.place is not None


def _restates(size: Value, value: object) -> bool:
    """Whether an assignment to a size only says what it already is, as in `m, n = A.shape`."""
    if isinstance(value, values.Size):
        return value.type == size.type
    return isinstance(value, Value) and value.expr is size.expr


def _holds(var: Var, value: object) -> bool:
    """Whether a variable can take a value without changing it."""
    if not values.is_numeric(value) or not isinstance(var.type, DType):
        return False
    given = value.type if isinstance(value, Value) else values.as_expr(value).type
    if isinstance(given, DType) and given.is_integer and var.type.is_integer:
        is_within = var.type.lowest <= given.lowest and given.highest <= var.type.highest
        return is_within and given.lanes == var.type.lanes
    return given == var.type


class Assigner(Evaluator):
    """Binds names and stores values."""

    def _evaluate_for(self, target: ast.expr, node: ast.expr) -> Any:
        """Evaluate a right side, naming what it creates after the target."""
        if isinstance(target, ast.Tuple) and isinstance(node, ast.Tuple):
            is_plain = not any(isinstance(x, ast.Starred) for x in (*target.elts, *node.elts))
            if is_plain and len(target.elts) == len(node.elts):
                return tuple(map(self._evaluate_for, target.elts, node.elts))
        self.builder.name_hint = getattr(target, "id", None) or getattr(target, "attr", "")
        value = self.evaluate(node)
        self.builder.name_hint = ""
        return value

    def run_assign(self, node: ast.Assign) -> None:
        value = self._evaluate_for(node.targets[0], node.value)
        if self._is_alias(value) and isinstance(value, tuple | list):
            self.builder.aliases += value
        for target in node.targets:
            for single, part in self.unpack(target, value):
                self._assign(single, part)

    def run_augassign(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            with self.at(target):
                old = owner[key]
            old = old.read() if isinstance(old, Value) else old
            self._store_item(owner, key, operate(node.op, old, self.evaluate(node.value)))
            return
        old = self.evaluate(target)
        if isinstance(old, BufferView) and old.ir.shape == (build.integer(1),):
            old = old[0]
        operand = self.evaluate(node.value)
        in_place = getattr(old, _IN_PLACE[type(node.op)], None)
        is_global = isinstance(target, ast.Name) and self.scope.binding(target.id) is None
        # As in Python, every other name for a list or an array sees it change.
        new = NotImplemented if in_place is None or is_global else in_place(operand)
        if new is not old:
            self._assign(target, operate(node.op, old, operand) if new is NotImplemented else new)

    def run_annassign(self, node: ast.AnnAssign) -> None:
        if not isinstance(node.target, ast.Name):
            raise error("only a plain name can be annotated")
        name, kind = node.target.id, self.evaluate(node.annotation)
        reason = f"line {node.lineno} declares it again in a run-time block"
        if isinstance(kind, type) and kind in _PYTHON_TYPES:
            kind = TypeName(_PYTHON_TYPES[kind])
        if node.value is None:
            self.builder.name_hint = name
            self.hide(name, reason)
            if isinstance(kind, LocalArray):
                self.scope.bind(name, allocation.alloc_local(kind.shape, str(kind.dtype)))
            elif isinstance(kind, TypeName):
                self.scope.bind(name, allocation.local_scalar(kind), "variable")
            else:
                raise error(f"`{name}` needs a value, or a type such as T.float32 or T.f32[4]")
            return
        value = self._evaluate_for(node.target, node.value)
        if isinstance(kind, LocalArray):
            raise error("a local array takes no first value", "assign to its elements in a loop")
        if isinstance(kind, TypeName | LetType | HandleType):
            self.hide(name, reason)
        if isinstance(value, UnfilledMap):
            self.scope.bind(name, value)
        elif isinstance(kind, TypeName):
            self.declare(name, Value(values.typed(values.convert(value, kind.type))))
        elif isinstance(kind, LetType):
            is_typed = isinstance(kind.type, TypeName)
            expr = values.convert(value, kind.type.type) if is_typed else values.as_expr(value)
            expr = values.typed(expr) if is_typed else expr
            fixed = self.builder.let(name, expr) if build.known_int(expr) is None else expr
            self.scope.bind(name, Value(fixed), "T.let")
        elif isinstance(kind, HandleType):
            self.declare(name, Value(values.as_pointer(value, f"`{name}`")))
        else:
            self._assign(node.target, value)

    def hide(self, name: str, reason: str) -> None:
        """A name is about to be bound for this block alone, where Python would overwrite it."""
        for binding in self.scope.shadowed(name):
            if binding is not self.scope.names.get(name):
                self.builder.hidden[binding] = reason

    def bind_loop_variable(self, name: str, value: Any) -> None:
        """As in Python, a variable of that name keeps the value once the loop has ended."""
        builder = self.builder
        for binding in self.scope.shadowed(name):
            var = getattr(binding.value, "place", None) if binding.kind == "variable" else None
            if (
                isinstance(var, Var)
                and _holds(var, value)
                and builder.can_assign(var, binding.frame)
            ):
                values.store(var, value)
                binding.note_assignment()
            elif binding is not self.scope.names.get(name):
                builder.hidden[binding] = (
                    f"the loop at line {builder.span.line} cannot store {values.describe(value)} "
                    f"in the {binding.kind.replace('alias', 'object')} of that name"
                )
        self.scope.bind(name, value, "loop variable")

    def declare(self, name: str, value: Any) -> None:
        """Bind a name anew: a number is copied into a variable, and anything else is named."""
        if isinstance(value, Aggregate) and not self._is_alias(value):
            self.scope.bind(name, value._declare(name), "variable")
            return
        if not values.is_numeric(value) or self._is_alias(value):
            self.scope.bind(name, value)
            return
        if isinstance(value, Value) and isinstance(value.type, Pointer):
            self.scope.bind(name, Value(self.builder.share(value.expr, name)))
            return
        var = self.builder.let(name, values.as_expr(value), mutable=True)
        if not isinstance(value, Value):
            self.builder.from_literal.add(var)
        self.scope.bind(name, Value(var, var), "variable")

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._assign_name(target.id, value)
        elif isinstance(target, ast.Subscript):
            self._store_item(self.evaluate(target.value), self.evaluate(target.slice), value)
        elif isinstance(target, ast.Attribute):
            self.note_name(target.attr)
            self._store_field(self.evaluate(target.value), target.attr, value)
        else:
            raise error("this cannot be assigned to")

    def _assign_name(self, name: str, value: Any) -> None:
        old = self.scope.binding(name)
        if isinstance(value, values.Size) and old is None:
            self.scope.bind(name, Value(value.expr), "size")
        elif old is None:
            self.declare(name, value)
        elif old.kind == "size" and _restates(old.value, value):
            return
        elif old.kind not in ("variable", "alias"):
            raise error(
                f"`{name}` is a {old.kind}, so it cannot change",
                f"copy it to a variable with another name first: `my_{name} = {name}`",
            )
        elif isinstance(old.value, AggregateVariable):
            if not old.value.store(value, can_rebind=old.frame is self.builder.frame):
                self._rebind(name, old, value)
        elif isinstance(value, Aggregate) and old.kind == "variable":
            if old.frame is not self.builder.frame:
                raise error(
                    f"`{name}` began as a number, so it cannot hold {value!r}",
                    "start it as a tile of that shape, with tile.zeros or tile.full",
                )
            self._rebind(name, old, value)
        elif self._is_alias(value) or (place := self._storage_of(old, value)) is None:
            self._rebind(name, old, value)
        else:
            values.store(place, value)
        if old is not None:
            old.note_assignment()

    def _storage_of(self, binding: Binding, value: object) -> Var | Load | None:
        held = binding.value
        if isinstance(held, BufferView) and held.ir.shape == (build.integer(1),):
            return held[0].place if values.is_numeric(value) else None
        return held.place if is_scalar_reference(held) else None

    def _rebind(self, name: str, old: Binding, value: Any) -> None:
        if old.frame is not self.builder.frame:
            raise error(
                f"`{name}` names something fixed while compiling, "
                "so it cannot change inside a run-time block",
                "use a new name, or choose with an index into one buffer",
            )
        with self.inner_scope() as scratch:
            self.declare(name, value)
            new = scratch.names.pop(name)
        old.value, old.kind = new.value, new.kind
        self.builder.note_rebinding(old)

    def _store_item(self, owner: Any, key: Any, value: Any) -> None:
        if hasattr(type(owner), "misuse_as_value") or isinstance(owner, Aggregate):
            owner[key] = value
        elif isinstance(owner, Value):
            self._store_lane(owner, key, value)
        elif is_scalar_reference(item := owner[key]):
            values.store(item.place, value)
        else:
            raise error(
                f"the items of {values.describe(owner)} are fixed while compiling",
                "keep values that change in an array from T.alloc_local",
            )

    def _store_lane(self, vector: Value, key: Any, value: Any) -> None:
        dtype: Any = vector[key].type
        if not isinstance(vector.place, Var) or not isinstance(vector.type, DType):
            raise error(
                "only a lane of a vector variable can be assigned to",
                f'to write one lane of a buffer, index its .view("{dtype}")',
            )
        index = values.lane_index(key, vector.type)
        if build.known_int(index) is None:
            count = build.integer(vector.type.lanes)
            index = self.builder.let("lane", Call(ops.LANE_INDEX, (index, count), index.type))
        new = self.builder.share(values.convert(value, dtype))
        lanes = []
        for lane, old in enumerate(promotion.lanes_of(vector.place)):
            is_chosen = build.binary(ops.EQUAL, index, build.integer(lane))
            lanes.append(build.call(ops.SELECT, (is_chosen, new, old), dtype))
        values.store(vector.place, Value(Call(ops.MAKE_VECTOR, tuple(lanes), vector.type)))

    def _store_field(self, owner: Any, name: str, value: Any) -> None:
        old: Any = getattr(owner, name, None)
        if is_scalar_reference(old) and not self._is_alias(value):
            values.store(old.place, value)
        elif hasattr(owner, name) or not getattr(owner, "_is_meta_class", False):
            raise error(
                f"`{name}` is not a scalar field, so it cannot be assigned to",
                "in a @T.meta_class, make it one with `self.field = T.local_scalar(dtype)`",
            )
        else:
            setattr(owner, name, value)
