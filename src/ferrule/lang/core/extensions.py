"""How a library adds values and loops to the language, as `ferrule.tile` does."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import ClassVar, ParamSpec, TypeVar, cast

from ferrule.lang.core.context import error

P = ParamSpec("P")
R = TypeVar("R")


class Aggregate(ABC):
    """A value that stands for many numbers."""

    _is_no_number: ClassVar[str]  # The hint for a place that takes one number.

    @abstractmethod
    def __setitem__(self, key: object, value: object) -> None: ...

    @abstractmethod
    def _printed(self) -> Sequence[object]:
        """The strings and the numbers that `print` shows, in order."""

    @abstractmethod
    def _elementwise(self, function: Callable[..., object], operands: Sequence[object]) -> object:
        """Apply a function of numbers to each element. This is one of the operands."""

    @abstractmethod
    def _declare(self, name: str) -> AggregateVariable:
        """A new variable that starts with this value."""


class AggregateVariable(ABC):
    @abstractmethod
    def read(self) -> Aggregate:
        """What it holds at this point of the program."""

    @abstractmethod
    def store(self, value: object, *, can_rebind: bool) -> bool:
        """Assign to it. False asks for a new variable instead, which only `can_rebind` allows."""


class LaunchLoop(ABC):
    """What host code loops over to launch a kernel, whose iterations run in any order."""

    @abstractmethod
    def launch(self, parse_body: Callable[[object], None]) -> None:
        """`parse_body` takes the value of the loop's target. In it, `continue` is a `return`."""


# By the name of a package: what takes the place of its objects that are indexed or called.
stand_ins: dict[str, Callable[[object], object]] = {}


def adopted(value: R) -> R:
    """A value, or what stands in for it if it is from another language, as a Triton kernel is."""
    owner = value if isinstance(value, type | FunctionType) else type(value)
    package = str(owner.__module__).partition(".")[0]
    stand_in = stand_ins.get(package)
    # Triton itself would try to launch it now, on a GPU, with arguments that hold no data.
    if stand_in is None and package == "triton" and hasattr(type(value), "run"):
        raise error(
            "launching a Triton kernel needs Ferrule's support for Triton, which is not loaded",
            "add `import ferrule.foreign` above this function",
        )
    return value if stand_in is None else cast(R, stand_in(value))


def over_aggregates(function: Callable[P, R]) -> Callable[P, R]:
    """Lets a function of numbers take aggregates too."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> R:
        for arg in args:
            if Aggregate in type(arg).__mro__:  # Much quicker than an ABC's isinstance.
                bound = functools.partial(function, **options)
                return cast(R, cast(Aggregate, arg)._elementwise(bound, args))
        return function(*args, **options)

    return call
