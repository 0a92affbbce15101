"""A configuration's conditions. They are parsed as host code, so `and`, `or` and `not` work."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType

from ferrule.errors import ArgumentError, KernelError, Span
from ferrule.forks import cached_property
from ferrule.ir import build
from ferrule.ir.nodes import Expr
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import Value, as_condition
from ferrule.lang.parser.expressions import Evaluator
from ferrule.lang.parser.inlining import Inline
from ferrule.lang.parser.source import scope_of


class Condition:
    """A lambda or a function, whose parameters name what it wants to know."""

    def __init__(self, function: Callable[..., object], role: str) -> None:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise ArgumentError(
                f"a Config's `{role}` is a function, as in `{role}=lambda x: x.size > 1024`, "
                f"not {function!r:.80}"
            )
        self._function, self._role = function, role
        self._parameters = inspect.signature(function).parameters
        self.required_names = {
            name for name, each in self._parameters.items() if each.default is each.empty
        }
        if function.__name__ == "<lambda>":
            self._lines = _lines_around(function)  # Now, because the file may change later.
        elif not isinstance(function, Inline):
            self._function = Inline(function, by_value=True)

    def test(self, known: Mapping[str, object], given: Expr) -> Expr:
        """Whether both `given` and this hold. This is evaluated only where `given` does."""
        arguments = {name: known.get(name, each.default) for name, each in self._parameters.items()}
        for name in self.required_names - known.keys():
            raise error(f"a Config's `{self._role}` names `{name}`, which has no value here")
        scope = scope_of(inspect.unwrap(self._function))
        evaluator = Evaluator(inspect.unwrap(self._function).__code__.co_filename, scope)

        def holds() -> object:
            if isinstance(self._function, Inline):
                return self._function(**arguments)
            for name, value in arguments.items():
                scope.bind(name, value)
            return evaluator.test(self._lambda.body)

        if given == build.TRUE:
            return current().share(as_condition(holds()), self._role)
        both = evaluator.either(given, lambda: Value(as_condition(holds())), lambda: False)
        return current().share(as_condition(both), self._role)

    @cached_property
    def _lambda(self) -> ast.Lambda:
        return _find_lambda(self._function, self._lines)


def call_as_host_code(function: FunctionType, *args: object) -> object:
    """Call a plain function or lambda by parsing it, so that it can branch on run-time values."""
    if function.__name__ != "<lambda>":
        return Inline(function, by_value=True)(*args)
    bound, scope = inspect.signature(function).bind(*args), scope_of(function)
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        scope.bind(name, value)
    node = _find_lambda(function, _lines_around(function))
    return Evaluator(function.__code__.co_filename, scope).evaluate(node.body)


def _find_lambda(function: Callable[..., object], lines: list[str]) -> ast.Lambda:
    """The innermost lambda whose body holds all of the function's instructions."""
    code, parameters = function.__code__, list(inspect.signature(function).parameters)
    places = [
        ((line, start), (last_line, end))
        for line, last_line, start, end in code.co_positions()
        if line and last_line and start is not None and end
    ]
    found = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and [arg.arg for arg in (*node.args.args, *node.args.kwonlyargs)] == parameters
        and all(
            (node.lineno, node.col_offset) <= start
            and end <= (node.end_lineno or 0, node.end_col_offset or 0)
            for start, end in places
        )
    ]
    if not found or (len(found) > 1 and not places):
        raise KernelError(
            Span(code.co_filename, code.co_firstlineno),
            "the source of this lambda cannot be found",
            "write the condition with `def`",
        )
    return found[-1]


def _lines_around(function: Callable[..., object]) -> list[str]:
    try:
        return inspect.findsource(function)[0]
    except OSError:
        raise KernelError(
            Span(function.__code__.co_filename, function.__code__.co_firstlineno),
            "the source of this lambda cannot be read",
            "define it in a file or a notebook cell, not in a string or at the plain prompt",
        ) from None
