"""What an author writes in a plugin class, besides its methods."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from ferrule.errors import ArgumentError
from ferrule.ir.types import MAX_RANK, SCALARS
from ferrule.runtime.tensor import dtype_name

Element = TypeVar("Element")
Method = Callable[..., Any]
REQUIRED: Any = object()


def _is_integer(value: object, lowest: int, highest: int) -> bool:
    return isinstance(value, Integral) and lowest <= int(value) <= highest


def _checked_method(method: object, subject: str) -> Method:
    if not inspect.isfunction(method):
        raise ArgumentError(f"{subject} must be a plain method, but is {method!r:.80}")
    return method


class Input:
    """The types that an input accepts: those listed, those of the input it is `like`, or else all.

    With `ndim`, only that rank is accepted. An input is optional when its parameter in `outputs`
    defaults to None. `enqueue` may write an `inplace` input, which `outputs` must return. For a
    parameter like `*parts`, it describes each part. Without `none_if_absent`, `enqueue` gets an
    absent input as a tensor with no axes and no bytes, so the same code serves with and without it.
    """

    shape_length = 0

    def __init__(
        self,
        *dtypes: object,
        like: str | None = None,
        ndim: int | None = None,
        inplace: bool = False,
        none_if_absent: bool = True,
    ) -> None:
        if dtypes and like:
            raise ArgumentError("an Input lists its types or is `like` another, but not both")
        if ndim is not None and not _is_integer(ndim, 0, MAX_RANK):
            raise ArgumentError(f"an Input's ndim is from 0 to {MAX_RANK}, not {ndim!r}")
        for name, flag in (("inplace", inplace), ("none_if_absent", none_if_absent)):
            if not isinstance(flag, bool):
                raise ArgumentError(f"an Input's {name} is True or False, not {flag!r:.80}")
        self.dtypes = tuple(dict.fromkeys(map(dtype_name, dtypes or SCALARS)))
        self.like = like
        self.ndim = ndim
        self.inplace = inplace
        self.none_if_absent = none_if_absent


class ShapeInput(Input):
    """`length` integers that the host knows before the call.

    `outputs` gets them as a tuple. `enqueue` does not, and reads its outputs' shapes instead.
    """

    def __init__(self, length: int) -> None:
        if not _is_integer(length, 1, MAX_RANK):
            raise ArgumentError(f"a ShapeInput holds 1 to {MAX_RANK} integers, not {length!r}")
        super().__init__("int32", "int64")
        self.shape_length = length


class Array(Generic[Element]):
    """The annotation of a constant array, as in `weight: ferrule.Array[np.int8]`.

    It is flat. Kernels read it on their device, and `.size` is its length.
    """

    if TYPE_CHECKING:
        size: int

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...


@dataclass(frozen=True)
class FieldOptions:
    default: Any
    name: str | None


def field(*, default: Any = REQUIRED, name: str | None = None) -> Any:
    """A field that models and other hosts know by another `name`."""
    if not isinstance(name, str | None):
        raise ArgumentError(f"a field's name is a string, not {name!r:.80}")
    return FieldOptions(default, name)


@dataclass(frozen=True)
class Tactic:
    id: int
    method: Method
    _: KW_ONLY
    device: str | None = None
    compute_capability: tuple[int, int] = (0, 1 << 16)
    when: Method | None = None


def tactic(
    id: int,
    *,
    device: Literal["cpu", "cuda"] | None = None,
    compute_capability: int | tuple[int, int] = 0,
    when: Method | None = None,
) -> Callable[[Method], Tactic]:
    """Mark another way to do what `enqueue` does, for a builder to time.

    Plans store `id`, so never give an old one a new meaning. `compute_capability` is the lowest
    that the tactic runs on, or the lowest and highest. `when` takes the arguments of `outputs`, and
    can depend on fields, types and ranks, but not on extents.
    """
    if not isinstance(id, int) or not 0 < id < 1 << 31:
        raise ArgumentError(f"a tactic's id is a positive int32 (`enqueue` is 0), not {id!r}")
    if device not in (None, "cpu", "cuda"):
        raise ArgumentError(f"a tactic's device is 'cpu', 'cuda' or None, not {device!r}")
    span = (
        (compute_capability, 1 << 16) if isinstance(compute_capability, int) else compute_capability
    )
    if (
        not isinstance(span, tuple | list)
        or [_is_integer(n, 0, 1 << 16) for n in span] != [True] * 2
    ):
        raise ArgumentError(
            f"compute_capability is written like 90 or (80, 89), not {compute_capability!r:.80}"
        )
    if when is not None:
        _checked_method(when, "a tactic's `when`")
    return lambda method: Tactic(
        id, _checked_method(method, "a tactic"), device=device, compute_capability=span, when=when
    )


@dataclass(frozen=True)
class PrepareStep:
    method: Method


def prepare(method: Method | None = None) -> Any:
    """Mark compiled host code that runs once for each device, and whose result clones share.

    It reads fields, launches kernels, and returns one or more buffers from `ferrule.workspace`.
    `enqueue` reads the result as an attribute of the same name. A returned element of such a buffer
    becomes a number that host code can use.
    """
    return PrepareStep(_checked_method(method, "what @ferrule.prepare marks"))
