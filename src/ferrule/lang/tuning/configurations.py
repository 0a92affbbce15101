"""A kernel's configurations, and the host code that launches one of them.

Any kind of kernel becomes tunable by holding a `Configurations` and calling its `launch`.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

import numpy as np

from ferrule.errors import ArgumentError, did_you_mean
from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Expr, If
from ferrule.ir.types import INT32
from ferrule.lang.builtins.ids import thread_id
from ferrule.lang.builtins.launch import Kernel
from ferrule.lang.core import targets
from ferrule.lang.core.context import current, error
from ferrule.lang.core.effects import perform
from ferrule.lang.tuning.conditions import Condition

# Configurations have the ten-digit ids that begin with 1, as `plugins/native/definition.h` knows.
_FIRST_ID = _ID_COUNT = 10**9
# Parsing for this tactic finds the others quickly, since it parses no tuned kernel.
SURVEY = -1
# What a survey has in place of a launch. `$0` identifies the kernel, and `$1` is a tactic that
# holds only the configuration which the rule chooses, or else 0.
SURVEYED_LAUNCH = Intrinsic("surveyed_launch", "", "", where="host")
# Ends a title, so that a time or a kernel is not put down to a configuration that did not run.
_AT_RUN_TIME = " if `when` holds, else as 0"


class Config:
    """Values for a kernel's `T.constexpr` parameters.

    It runs only `when` that condition holds. Tactic 0 also passes it over unless `prefer` holds.
    Each is a function of the kernel's parameters that it names, and of `target`.
    """

    def __init__(
        self,
        *,
        when: Callable[..., object] | None = None,
        prefer: Callable[..., object] | None = None,
        **constants: object,
    ) -> None:
        self.constants: Mapping[str, object] = MappingProxyType(constants)
        self._when = None if when is None else Condition(when, "when")
        self._prefer = None if prefer is None else Condition(prefer, "prefer")
        self._text = ", ".join(f"{name}={_text(constants[name])}" for name in sorted(constants))

    def __repr__(self) -> str:
        return f"Config({self._text})"


def _text(value: object) -> str:
    """The same in every process and release, since ids are made from it and plans store them."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return repr(str(value))
    if value is None or isinstance(value, int | float):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = sorted(field.name for field in dataclasses.fields(value))
        parts = (f"{name}={_text(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({', '.join(parts)})"
    raise ArgumentError(
        "a Config holds numbers, strings, None, enums, and tuples or dataclasses of those, "
        f"from which its tactic's id is made, but got {value!r:.80}"
    )


@dataclasses.dataclass(frozen=True)
class Selection:
    tactic: int
    found: dict[int, str]
    on_demand_positions: Iterator[int] = dataclasses.field(default_factory=itertools.count)


_selection: ContextVar[Selection | None] = ContextVar("selection", default=None)


def current_selection() -> Selection:
    return _selection.get() or Selection(0, {})


@contextmanager
def selecting(tactic: int) -> Iterator[dict[int, str]]:
    """Parse for this tactic. The result collects a title for each tactic that the code offers."""
    selection = Selection(tactic, {})
    token = _selection.set(selection)
    try:
        yield selection.found
    finally:
        _selection.reset(token)


class Configurations:
    """The configurations of the kernel `name`, in the order in which tactic 0 considers them."""

    def __init__(self, name: str, configs: Sequence[Config], parameters: Collection[str]) -> None:
        if not configs:
            raise ArgumentError(f"`{name}` needs at least one ferrule.Config to be tuned with")
        self._name = name
        self._configs: dict[int, Config] = {}
        for config in configs:
            for condition in filter(None, (config._when, config._prefer)):
                for unknown in condition.required_names - {*parameters, "target"}:
                    hint = did_you_mean(unknown, [*parameters, "target"])
                    raise ArgumentError(
                        f"a condition of {config} names `{unknown}`, which is neither `target` "
                        f"nor a parameter of `{name}`. {hint}".strip()
                    )
            digest = hashlib.sha256(self._title(config).encode()).digest()
            tactic = _FIRST_ID + int.from_bytes(digest[:8], "little") % _ID_COUNT
            if (other := self._configs.get(tactic)) and other._text == config._text:
                raise ArgumentError(f"`{name}` lists {config} twice. Join its conditions with `or`")
            if other:
                raise ArgumentError(_collision(tactic, self._title(other), self._title(config)))
            self._configs[tactic] = config

    def _title(self, config: Config) -> str:
        return f"{self._name}({config._text})"

    def launch(self, arguments: Mapping[str, object], launch: Callable[[Config], None]) -> None:
        """Emit host code that calls `launch` for one configuration.

        Conditions take their parameters from `arguments` and from their own configuration.
        """
        visible = {"target": targets.target(), **arguments}
        targets.depend_on_tactic()
        selection = current_selection()
        tests: dict[int, tuple[Expr, Expr]] = {}
        for tactic, config in self._configs.items():
            known = {**visible, **config.constants}
            can_run = _test(config._when, known)
            if can_run == build.FALSE:
                continue
            is_default = _test(config._prefer, known, given=can_run)
            tests[tactic] = can_run, is_default
            title = self._title(config)
            other = selection.found.setdefault(tactic, title).removesuffix(_AT_RUN_TIME)
            if other != title:
                raise error(_collision(tactic, other, title))
            if can_run != build.TRUE:
                selection.found[tactic] = title + _AT_RUN_TIME
        if not tests:
            raise error(
                f"no configuration of `{self._name}` applies to these arguments on "
                f"{targets.target()}",
                "end the list with one that has no `when`",
            )
        pinned = [(t, can_run) for t, (can_run, _) in tests.items() if t == selection.tactic]
        preferred = [(t, is_default) for t, (_, is_default) in tests.items()]
        possible = [(t, can_run) for t, (can_run, _) in tests.items()]
        cases = _in_turn([*pinned, *preferred, *possible])
        if selection.tactic == SURVEY:
            # A tactic that tests its `when` at run time holds the configurations to fall back on.
            self._leave_out([(t if tests[t][0] == build.TRUE else 0, test) for t, test in cases])
        else:
            with selecting(0):  # A survey would not reach a tuned kernel that this one launches.
                self._branch(cases, launch)

    def _leave_out(self, cases: Sequence[tuple[int, Expr]]) -> None:
        perform(SURVEYED_LAUNCH, build.integer(min(self._configs)), _first_that_holds(cases))
        stand_in_for_a_kernel()

    def _branch(self, cases: Sequence[tuple[int, Expr]], launch: Callable[[Config], None]) -> None:
        """Each configuration is launched from one place, however many cases lead to it."""
        builder, order = current(), list(dict.fromkeys(tactic for tactic, _ in cases))
        chosen, none = builder.share(_first_that_holds(cases), "configuration"), build.integer(0)
        if cases[-1][1] != build.TRUE:
            message = f"{self._name}: no configuration's `when` holds for these arguments"
            builder.require(build.binary(ops.NOT_EQUAL, chosen, none), "argument", message)

        def from_position(position: int) -> None:
            if position == len(order) - 1:
                return launch(self._configs[order[position]])
            with builder.nested("branch") as this:
                launch(self._configs[order[position]])
            with builder.nested("branch") as later:
                from_position(position + 1)
            is_this = build.binary(ops.EQUAL, chosen, build.integer(order[position]))
            builder.emit(If(is_this, this.body, later.body, builder.span))

        from_position(0)


def stand_in_for_a_kernel() -> None:
    """A kernel that launches only one which is left out must still have device code."""
    builder = current()
    host = builder.frame
    builder.frames.append(Kernel())
    thread_id([1])
    builder.end_kernel_above(host)


def _test(
    condition: Condition | None, known: Mapping[str, object], given: Expr = build.TRUE
) -> Expr:
    return given if condition is None else condition.test(known, given)


def _first_that_holds(cases: Sequence[tuple[int, Expr]]) -> Expr:
    chosen: Expr = build.integer(0)
    for tactic, test in reversed(cases):
        chosen = build.call(ops.SELECT, (test, build.integer(tactic), chosen), INT32)
    return chosen


def _in_turn(cases: Sequence[tuple[int, Expr]]) -> list[tuple[int, Expr]]:
    """The cases that can be the first to hold."""
    reachable: list[tuple[int, Expr]] = []
    for case in dict.fromkeys(cases):
        if case[1] != build.FALSE:
            reachable.append(case)
        if case[1] == build.TRUE:
            break
    return reachable


def _collision(tactic: int, first: str, second: str) -> str:
    return f"{first} and {second} happen to have the same tactic id, {tactic}. Rename a kernel"
