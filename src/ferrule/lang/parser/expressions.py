"""Evaluates Python expressions, in which run-time values become IR."""

from __future__ import annotations

import ast
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ferrule.errors import KernelError, Span
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Assign, Body, Const, Expr, If, Let, Var
from ferrule.ir.types import BOOL, DType
from ferrule.lang.builtins import operations, python_print
from ferrule.lang.core import expansion, promotion, snapshots, values
from ferrule.lang.core.authorship import is_own_file
from ferrule.lang.core.context import Builder, current, error
from ferrule.lang.core.extensions import AggregateVariable, adopted
from ferrule.lang.core.sequences import RunTimeSequence, Spread
from ferrule.lang.core.values import Value, as_condition, computed
from ferrule.lang.parser.diagnostics import (
    explain_numpy_function,
    explain_wrong_arguments,
    located,
    missing_attribute,
    move_into_helper,
    unsupported,
)
from ferrule.lang.parser.python_builtins import contains, meaning_of, negation
from ferrule.lang.parser.source import Scope

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: negation,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: contains,
    ast.NotIn: lambda item, items: negation(contains(item, items)),
}
_PASSED_ON = (KernelError, RecursionError)
_METHODS = {kind: f"_{kind.__name__.lower()}" for kind in ast.expr.__subclasses__()}


class _Position:
    """Every node enters one, and a class costs a third of what `contextmanager` does."""

    __slots__ = ("_builder", "_outer", "_span")

    def __init__(self, builder: Builder, span: Span) -> None:
        self._builder, self._span = builder, span

    def __enter__(self) -> None:
        self._outer, self._builder.span = self._builder.span, self._span

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(failure, Exception) and not isinstance(failure, _PASSED_ON):
                raise located(failure, self._span) from failure
        finally:
            self._builder.span = self._outer


class Evaluator:
    """Evaluates the expressions of one function in its current scope."""

    def __init__(self, file: str, scope: Scope) -> None:
        self.file = file
        self.scope = scope
        self.builder = current()
        self._is_trusted = is_own_file(file)

    def at(self, node: ast.expr | ast.stmt | ast.arg) -> _Position:
        """A context that gives errors and statements the position of `node`."""
        try:
            span: Span = node.span  # type: ignore[union-attr]
        except AttributeError:  # A helper's nodes are evaluated at each of its calls.
            end = node.end_col_offset if node.end_lineno == node.lineno else 0
            span = vars(node)["span"] = Span(self.file, node.lineno, node.col_offset, end or 0)
        return _Position(self.builder, span)

    @contextmanager
    def inner_scope(self) -> Iterator[Scope]:
        outer, inner = self.scope, Scope(self.scope)
        self.scope = inner
        yield inner
        self.scope = outer
        outer.ended |= inner.ended | inner.names.keys()
        for binding in inner.names.values() if self.builder.hidden else ():
            if binding.kind == "loop variable":
                self.builder.hidden.pop(binding, None)

    def evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        with self.at(node):
            method = getattr(self, _METHODS[type(node)], None)
            if method is None:
                raise unsupported(node)
            return method(node)

    def _items(self, nodes: Sequence[ast.expr], *, may_spread: bool = False) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                value = self.evaluate(node.value)
                is_spread = may_spread and isinstance(value, RunTimeSequence)
                items += [Spread(value)] if is_spread else value
            else:
                items.append(self.evaluate(node))
        return items

    def _name(self, node: ast.Name) -> Any:
        return self._watched(self._glance(node), node)

    def _subscript(self, node: ast.Subscript) -> Any:
        return self._watched(self._glance(node), node)

    def _attribute(self, node: ast.Attribute) -> Any:
        owner = self._owner(node.value)
        self.note_name(node.attr)
        try:
            value = _read(getattr(owner, node.attr))
        except AttributeError as failure:
            if failure.name not in (node.attr, None):
                raise
            raise missing_attribute(owner, node) from None
        if self._is_trusted or snapshots.is_inert(value):
            return value
        # A module, or a plugin's `self`, hands out objects that were made before the kernel.
        if isinstance(owner, types.ModuleType) or hasattr(type(owner), "__getattr__"):
            self.builder.side_effects.note_origin(value, 0)
        elif snapshots.is_inert(owner):
            return value
        return self._watched(value, node)

    def _glance(self, node: ast.Name | ast.Subscript) -> Any:
        if isinstance(node, ast.Subscript):
            return _read(adopted(self._owner(node.value))[self.evaluate(node.slice)])
        value, frame = self.scope.find(node.id)
        if frame is None:
            self.note_name(node.id)
        if not self._is_trusted and not snapshots.is_inert(value):
            frames = self.builder.frames
            depth = frames.index(frame) + 1 if frame in frames else 0
            self.builder.side_effects.note_origin(value, depth)
        return _read(value)

    def _owner(self, node: ast.expr) -> Any:
        """Something of which only a part is wanted. That changes no table, however long it is."""
        if not isinstance(node, ast.Name | ast.Subscript):
            return self.evaluate(node)
        with self.at(node):
            value = self._glance(node)
            is_array = type(value).__name__ == "ndarray"
            if type(value) not in (list, tuple, dict) and not is_array:
                return self._watched(value, node)
            for part in (value, value.base) if is_array else (value,):
                self.builder.side_effects.refuse_if_stale(part, _label(node), self.builder.span)
            return value

    def note_name(self, name: str) -> None:
        if not self._is_trusted:
            self.builder.side_effects.note_name(name, self.builder.span)

    def _watched(self, value: Any, node: ast.expr) -> Any:
        if not self._is_trusted and not snapshots.is_inert(value):
            self.builder.side_effects.watch(value, _label(node), self.builder.span)
        return value

    def _slice(self, node: ast.Slice) -> slice:
        return slice(*(x and self.evaluate(x) for x in (node.lower, node.upper, node.step)))

    def _tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._items(node.elts))

    def _list(self, node: ast.List) -> list[Any]:
        return self._items(node.elts)

    def _set(self, node: ast.Set) -> set[Any]:
        return set(self._items(node.elts))

    def _dict(self, node: ast.Dict) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            found |= {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return found

    def _joinedstr(self, node: ast.JoinedStr) -> str:
        return "".join(self._items(node.values))

    def _formattedvalue(self, node: ast.FormattedValue) -> str:
        field = self._field(node)
        return format(field.value, field.spec)

    def _field(self, node: ast.expr) -> python_print.Field:
        if not isinstance(node, ast.FormattedValue):
            return python_print.Field(self.evaluate(node))
        value = self.evaluate(node.value)
        if node.conversion >= 0 and not python_print.is_run_time(value):
            value = ("{!" + chr(node.conversion) + "}").format(value)
        return python_print.Field(
            value, self.evaluate(node.format_spec) if node.format_spec else ""
        )

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        return operate(node.op, self.evaluate(node.operand))

    def _binop(self, node: ast.BinOp) -> Any:
        return operate(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _compare(self, node: ast.Compare) -> Any:
        def rest(left: Any, position: int) -> Any:
            right = self.evaluate(node.comparators[position])
            verdict = operate(node.ops[position], left, right)
            if position + 1 == len(node.ops):
                return verdict
            return self._short_circuit(True, verdict, lambda: rest(right, position + 1))

        return rest(self.evaluate(node.left), 0)

    def _boolop(self, node: ast.BoolOp, *, as_test: bool = False) -> Any:
        evaluate = self.test if as_test else self.evaluate
        result = evaluate(node.values[0])
        for later in node.values[1:]:
            is_and = isinstance(node.op, ast.And)
            result = self._short_circuit(is_and, result, partial(evaluate, later))
        return result

    def test(self, node: ast.expr) -> Any:
        """Evaluate a condition to a Python bool, or to a run-time one."""
        with self.at(node):
            if isinstance(node, ast.BoolOp):
                condition = as_condition(self._boolop(node, as_test=True))
            else:
                condition = as_condition(self.evaluate(node))
            return bool(condition.value) if isinstance(condition, Const) else computed(condition)

    def _short_circuit(self, is_and: bool, first: Any, second: Callable[[], Any]) -> Any:
        condition = as_condition(first)
        if isinstance(condition, Const):
            return second() if condition.value == is_and else first
        kept = Value(first.expr) if first.type != BOOL else not is_and
        if is_and:
            return self.either(condition, second, lambda: kept)
        return self.either(condition, lambda: kept, second)

    def _ifexp(self, node: ast.IfExp) -> Any:
        return self._choice(node.test, node.body, node.orelse)

    def _choice(self, test: ast.expr, if_true: ast.expr, if_false: ast.expr) -> Any:
        condition = self.test(test)
        if isinstance(condition, bool):
            return self.evaluate(if_true if condition else if_false)
        return self.either(
            condition.expr, lambda: self.evaluate(if_true), lambda: self.evaluate(if_false)
        )

    def either(self, condition: Expr, *arms: Callable[[], Any]) -> Any:
        """The value, or tuple of them, of one of two arms. Only that arm's statements run."""
        builder, rows, bodies = self.builder, [], []
        for arm in arms:
            with builder.nested("branch") as frame:
                is_tuple = isinstance(result := arm(), tuple)
                rows.append([*map(values.operand, result if is_tuple else (result,))])
            bodies.append(frame.body)
        if len(rows[0]) != len(rows[1]):
            raise error(f"one choice has {len(rows[0])} values, and the other {len(rows[1])}")
        pairs = [promotion.unify(pair) for pair in zip(*rows, strict=True)]
        if any(bodies):
            chosen: Sequence[Expr] = self._branch(condition, bodies, pairs)
        else:
            chosen = [_select(condition, *pair) for pair in pairs]
        return tuple(map(computed, chosen)) if is_tuple else computed(chosen[0])

    def _branch(self, condition: Expr, bodies: list[Body], pairs: list[list[Expr]]) -> list[Var]:
        builder = self.builder
        results = [Var(builder.name_hint or "chosen", first.type) for first, _ in pairs]
        for var in results:
            if not isinstance(var.type, DType):
                raise error("cannot choose between pointers that need statements to compute")
            builder.emit(Let(var, None, builder.span))
        for var, pair in zip(results, pairs, strict=True):
            builder.inherit_untyped(var, *pair)
        then, otherwise = (
            (
                *body,
                *(
                    Assign(var, pair[side], builder.span)
                    for var, pair in zip(results, pairs, strict=True)
                ),
            )
            for side, body in enumerate(bodies)
        )
        builder.emit(If(condition, then, otherwise, builder.span))
        return results

    def _call(self, node: ast.Call) -> Any:
        return self._watched(self.call(self.evaluate(node.func), node), node.func)

    def call(self, function: Any, node: ast.Call) -> Any:
        if function is operations.if_then_else and len(node.args) == 3 and not node.keywords:
            return self._choice(*node.args)
        if function is print:
            return self._print(node)
        is_length = function is len and [*map(type, node.args)] == [ast.Name]
        if is_length:
            args = [self._owner(node.args[0])]
        else:
            helper = function.func if isinstance(function, partial) else function
            args = self._items(node.args, may_spread=hasattr(type(helper), "_takes_spread"))
        options = self._options(node)
        if function is len and len(args) == 1 and hasattr(args[0], "misuse_as_value"):
            return args[0].shape[0]
        if len(args) > 1 and any(function is each for each in (getattr, hasattr, setattr)):
            self.note_name(args[1])
        function = meaning_of(adopted(function), args, options)
        try:
            return function(*args, **options)
        except Exception as failure:
            if isinstance(failure, TypeError):
                explain_numpy_function(function, args)
                explain_wrong_arguments(ast.unparse(node.func), function, args, options)
            move_into_helper(failure, self.builder.span)
            raise

    def _options(self, node: ast.Call) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            options |= {keyword.arg: value} if keyword.arg else value
        return options

    def _print(self, node: ast.Call) -> None:
        items: list[object] = []
        for arg in node.args:
            if isinstance(arg, ast.JoinedStr):
                items.append(python_print.FormattedString(tuple(map(self._field, arg.values))))
            else:
                items += self._items([arg])
        python_print.print_(*items, **self._options(node))

    def _lambda(self, node: ast.Lambda) -> Callable[..., Any]:
        signature, closure = self.signature(node.args), self.scope

        def call(*args: Any, **options: Any) -> Any:
            bound, scope = signature.bind(*args, **options), Scope(closure)
            bound.apply_defaults()
            note_defaults(signature)
            for name, value in bound.arguments.items():
                scope.bind(name, value)
            with expansion.call_of(node, "lambda"):
                return Evaluator(self.file, scope).evaluate(node.body)

        return call

    def signature(self, arguments: ast.arguments) -> inspect.Signature:
        kinds = inspect.Parameter
        positional = [*arguments.posonlyargs, *arguments.args]
        padding = [None] * (len(positional) - len(arguments.defaults))
        groups: list[tuple[Any, Sequence[ast.arg | None], Sequence[ast.expr | None]]] = [
            (kinds.POSITIONAL_OR_KEYWORD, positional, [*padding, *arguments.defaults]),
            (kinds.VAR_POSITIONAL, [arguments.vararg], [None]),
            (kinds.KEYWORD_ONLY, arguments.kwonlyargs, arguments.kw_defaults),
            (kinds.VAR_KEYWORD, [arguments.kwarg], [None]),
        ]
        return inspect.Signature(
            [
                kinds(name.arg, kind, default=self.evaluate(default) if default else kinds.empty)
                for kind, names, defaults in groups
                for name, default in zip(names, defaults, strict=True)
                if name is not None
            ]
        )

    def _generatorexp(self, node: ast.GeneratorExp) -> Iterable[Any]:
        return self._comprehension(node.generators, node.elt)

    def _listcomp(self, node: ast.ListComp) -> list[Any]:
        return list(self._comprehension(node.generators, node.elt))

    def _setcomp(self, node: ast.SetComp) -> set[Any]:
        return set(self._comprehension(node.generators, node.elt))

    def _dictcomp(self, node: ast.DictComp) -> dict[Any, Any]:
        pair = ast.copy_location(ast.Tuple([node.key, node.value], ast.Load()), node)
        return dict(self._comprehension(node.generators, pair))

    def _comprehension(self, clauses: list[ast.comprehension], element: ast.expr) -> Iterable[Any]:
        """As in Python, the first iterable is evaluated now, and each element when it is wanted."""
        clause, around = clauses[0], self.scope

        def elements(items: Iterable[Any], outer_copies: int) -> Iterator[Any]:
            scope = Scope(None)
            for item, copies in expansion.bounded(items, around=outer_copies):
                scope.is_superseded, scope = True, Scope(around)
                inner = Evaluator(self.file, scope)
                with expansion.copied(copies):
                    for name, part in inner.unpack_names(clause.target, item):
                        scope.bind(name, part)
                    if not all(map(inner.evaluate, clause.ifs)):
                        continue
                    if len(clauses) == 1:
                        found: Iterable[Any] = (inner.evaluate(element),)
                    else:
                        found = inner._comprehension(clauses[1:], element)
                yield from found

        with self.at(clause.iter):
            source = self.evaluate(clause.iter)
            if isinstance(source, RunTimeSequence):
                if clause.ifs or len(clauses) > 1:
                    raise error(
                        f"a generator over `{source.name}` has one `for`, and no `if` after it",
                        "write a loop, or `a if condition else b` as its element",
                    )
                return source.mapped(lambda item: next(elements((item,), self.builder.copies)))
            items = iter(source)
        return elements(items, self.builder.copies)

    def unpack_names(self, target: ast.expr, value: Any) -> list[tuple[str, Any]]:
        """Pair each name in a loop's target with its part of an item."""
        pairs = self.unpack(target, value)
        named = [(name.id, part) for name, part in pairs if isinstance(name, ast.Name)]
        if len(named) < len(pairs):
            raise error("the target of a loop must be made of plain names")
        return named

    def _is_alias(self, value: object) -> bool:
        return any(value is alias for alias in self.builder.aliases)

    def unpack(self, target: ast.expr, value: Any) -> list[tuple[ast.expr, Any]]:
        """Pair each single target of an assignment with its part of the value."""
        if not isinstance(target, ast.Tuple | ast.List):
            return [(target, value)]
        taken = itertools.islice(value, expansion.MAX_COPIES + 1)
        items = [item if self._is_alias(item) else _read(item) for item in taken]
        if len(items) > expansion.MAX_COPIES:
            raise error(f"cannot unpack more than {expansion.MAX_COPIES} values")
        targets = list(target.elts)
        for first, starred in enumerate(target.elts):
            if isinstance(starred, ast.Starred) and len(items) >= len(targets) - 1:
                last = first + len(items) - len(targets) + 1
                items[first:last], targets[first] = [items[first:last]], starred.value
        if len(items) != len(targets):
            raise error(f"expected {len(targets)} values to unpack, found {len(items)}")
        return [x for pair in zip(targets, items, strict=True) for x in self.unpack(*pair)]


def _select(condition: Expr, first: Expr, second: Expr) -> Expr:
    if second == build.FALSE:
        return build.binary(ops.AND, condition, first)
    if first == build.TRUE:
        return build.binary(ops.OR, condition, second)
    return build.call(ops.SELECT, (condition, first, second), first.type)


def note_defaults(signature: inspect.Signature) -> None:
    """A helper's default values were made before any block that calls it."""
    for parameter in signature.parameters.values():
        if not snapshots.is_inert(parameter.default):
            current().side_effects.note_origin(parameter.default, 0)


def _label(node: ast.expr) -> str:
    """A short name for an expression in a message."""
    if isinstance(node, ast.Attribute):
        return f"{_label(node.value)}.{node.attr}"
    return _label(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", "...")


def _read(value: Any) -> Any:
    if isinstance(value, AggregateVariable):
        return value.read()
    return value.read() if type(value) is Value else value


def operate(op: ast.AST, *operands: Any) -> Any:
    if not isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
        for value in operands:
            if hasattr(type(value), "misuse_as_value"):
                raise value.misuse_as_value()
    return OPERATORS[type(op)](*operands)
