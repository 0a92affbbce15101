"""Tiles as a kernel's author sees them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import ClassVar, Literal, NoReturn, TypeAlias, overload

from ferrule.ir import build
from ferrule.ir.nodes import Let, Var
from ferrule.ir.types import FLOAT32, INT32, DType, promote
from ferrule.lang.core import values
from ferrule.lang.core.context import current, error
from ferrule.lang.core.extensions import Aggregate, AggregateVariable
from ferrule.lang.core.values import Index, Numeric, TypeLike, TypeName, Value
from ferrule.tile.printing import printed_parts
from ferrule.tile.program import formulas
from ferrule.tile.program.formulas import Apply, Axes, Formula, Read, Shape, Variable, whole
from ferrule.tile.program.operations import Compute, Extract, Product, Reduce, record

Operand: TypeAlias = "Tile | Numeric"
_Key: TypeAlias = slice | EllipsisType | None
_Axes: TypeAlias = "Index | Sequence[Index]"
_Kind: TypeAlias = Literal["sum", "max", "min"]
_FACTORS = ("float16", "bfloat16", "float32", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")


def _binary(
    function: Callable[[Value, Value], object], *, reflected: bool = False
) -> Callable[[Tile, Operand], Tile]:
    if reflected:
        return lambda self, other: elementwise(function, (other, self))
    return lambda self, other: elementwise(function, (self, other))


def _both(
    function: Callable[[Value, Value], object],
) -> tuple[Callable[[Tile, Operand], Tile], Callable[[Tile, Operand], Tile]]:
    return _binary(function), _binary(function, reflected=True)


class Tile(Aggregate):
    """An array of a constant shape that one CTA works on. It is a value: it never changes.

    Operators and the functions of `T` apply to each element, and broadcast as in NumPy.
    """

    __array_ufunc__ = None  # Makes NumPy's scalars leave arithmetic to the reflected operators.

    _is_no_number = (
        "tile.load gathers rows, tile.store writes a tile, tile.where chooses by element, "
        "and .sum() is a number"
    )

    _instead: ClassVar = {
        "to": "write .astype(dtype)",
        "mean": "divide .sum() by the number of elements that count",
        "any": "write .max() of the mask",
        "all": "write .min() of the mask",
        **dict.fromkeys(("trans", "transpose", "permute"), "write .T"),
        **dict.fromkeys(
            ("reshape", "view"), "load it in that shape, or add an axis with [:, None]"
        ),
        **dict.fromkeys(
            ("argmax", "argmin"),
            "keep tile.arange where the tile equals its extreme, by tile.where, and take .min()",
        ),
    }

    def __init__(
        self, formula: Formula, shape: Shape, dtype: DType, *, is_transposed: bool = False
    ) -> None:
        self._formula = formula
        self.shape = shape
        self._type = dtype
        self._is_transposed = is_transposed

    @property
    def dtype(self) -> TypeName:
        return TypeName(self._type)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed. This moves no data."""
        formula = formulas.along(self._formula, tuple(reversed(range(self.ndim))))
        return Tile(formula, self.shape[::-1], self._type, is_transposed=not self._is_transposed)

    def astype(self, dtype: TypeLike) -> Tile:
        """Each element converted, as `T.cast` does."""
        if values.as_dtype(dtype) == self._type:
            return self
        return elementwise(lambda x: x.astype(dtype), (self,))

    def __getitem__(self, key: _Key | tuple[_Key, ...]) -> Tile:
        items = list(key) if isinstance(key, tuple) else [key]
        kept = sum(isinstance(x, slice) for x in items)
        dots = [i for i, x in enumerate(items) if x is ...] or [len(items)]
        items[dots[0] : dots[0] + 1] = [slice(None)] * (self.ndim - kept)
        if kept > self.ndim or not all(x is None or _is_whole_axis(x) for x in items):
            raise error(
                f"{self!r} can only be indexed by `None` and one `:` for each axis",
                "load the part that you need as a tile of its own, or choose with tile.where",
            )
        axes, extents = tuple(i for i, x in enumerate(items) if x is not None), iter(self.shape)
        shape = tuple(1 if x is None else next(extents) for x in items)
        return Tile(formulas.along(self._formula, axes), shape, self._type)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise error(f"{self!r} never changes", "make a new one with tile.where")

    @overload
    def sum(self, axis: None = None) -> Value: ...
    @overload
    def sum(self, axis: None = None, *, keepdims: Literal[True]) -> Tile: ...
    @overload
    def sum(self, axis: _Axes, keepdims: bool = False) -> Tile: ...
    def sum(self, axis: _Axes | None = None, keepdims: bool = False) -> Tile | Value:
        """The sum along axes, in at least 32 bits. With no axis left it is a number."""
        wide = promote(self._type, FLOAT32 if self._type.is_float else INT32)
        return self.astype(str(wide))._reduce("sum", axis, keepdims)

    @overload
    def max(self, axis: None = None) -> Value: ...
    @overload
    def max(self, axis: None = None, *, keepdims: Literal[True]) -> Tile: ...
    @overload
    def max(self, axis: _Axes, keepdims: bool = False) -> Tile: ...
    def max(self, axis: _Axes | None = None, keepdims: bool = False) -> Tile | Value:
        """The largest element along axes. Like `T.max`, it prefers a number to NaN."""
        return self._extreme("max", axis, keepdims)

    @overload
    def min(self, axis: None = None) -> Value: ...
    @overload
    def min(self, axis: None = None, *, keepdims: Literal[True]) -> Tile: ...
    @overload
    def min(self, axis: _Axes, keepdims: bool = False) -> Tile: ...
    def min(self, axis: _Axes | None = None, keepdims: bool = False) -> Tile | Value:
        """The smallest element along axes. Like `T.min`, it prefers a number to NaN."""
        return self._extreme("min", axis, keepdims)

    def _extreme(self, kind: _Kind, axis: _Axes | None, keepdims: bool) -> Tile | Value:
        wide = self._type if self._type.bits >= 32 else FLOAT32 if self._type.is_float else INT32
        return self.astype(str(wide))._reduce(kind, axis, keepdims).astype(self.dtype)

    def _reduce(self, kind: _Kind, axis: _Axes | None, keepdims: bool) -> Tile | Value:
        given = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        chosen = [values.as_constant(x, "an axis") for x in given]
        reduced = {x % self.ndim for x in chosen if -self.ndim <= x < self.ndim}
        if len(reduced) < len(chosen):
            raise error(f"{self!r} cannot be reduced along the axes {chosen}")
        shape = tuple(1 if i in reduced else extent for i, extent in enumerate(self.shape))
        result = Variable(kind, shape, self._type)
        record(Reduce(self.shape, result, self._formula, kind))
        if keepdims:
            return of_variable(result)
        if kept := [i for i in range(self.ndim) if i not in reduced]:
            axes = tuple(kept.index(i) if extent > 1 else None for i, extent in enumerate(shape))
            return Tile(Read(result, axes), tuple(shape[i] for i in kept), self._type)
        builder, scalar = current(), Var(kind, self._type)
        builder.emit(Let(scalar, None, builder.span))
        record(Extract(shape, scalar, whole(result)))
        return values.computed(scalar)

    def __matmul__(self, other: Tile) -> Tile:
        """The matrix product, in float32, or in int32 for integers."""
        if not isinstance(other, Tile) or self.ndim != 2 or other.ndim != 2:
            raise error(
                f"`@` takes two tiles of two axes, not {self!r} and {values.describe(other)}",
                "tile.load makes a tile from a buffer",
            )
        if self.shape[1] != other.shape[0]:
            raise error(
                f"cannot multiply {self.shape} by {other.shape}: the inner extents differ",
                "transpose the right side with .T" if self.shape[1] == other.shape[1] else "",
            )
        bytes_alike = self._type.bits == 8 == other._type.bits
        is_pair = self._type == other._type or (
            bytes_alike and self._type.is_float == other._type.is_float
        )
        if not is_pair or self.dtype not in _FACTORS or other.dtype not in _FACTORS:
            raise error(
                f"`@` cannot multiply {self.dtype} by {other.dtype}",
                f"convert both with .astype to one of {', '.join(_FACTORS)}",
            )
        shape = (self.shape[0], other.shape[1])
        result = Variable("product", shape, FLOAT32 if self._type.is_float else INT32)
        record(Product(shape, result, self._factor(), other._factor(), self.shape[1]))
        return of_variable(result)

    def _factor(self) -> Read:
        either_way = (self.shape, self.shape[::-1])
        if isinstance(self._formula, Read) and self._formula.variable.shape in either_way:
            return self._formula
        # It is computed the way round that its data lies.
        kept = self.T._kept("factor").T if self._is_transposed else self._kept("factor")
        assert isinstance(kept._formula, Read)
        return kept._formula

    def _kept(self, name: str) -> Tile:
        variable = Variable(name, self.shape, self._type)
        record(Compute(self.shape, variable, self._formula))
        return of_variable(variable)

    def _broadcast_to(self, shape: Shape) -> Formula:
        is_repeated = math.prod(shape) > math.prod(self.shape)
        once = self._kept("part") if is_repeated and isinstance(self._formula, Apply) else self
        axes: Axes = tuple(range(len(shape) - self.ndim, len(shape)))
        return formulas.along(once._formula, axes)

    def _elementwise(self, function: Callable[..., object], operands: Sequence[object]) -> Tile:
        return elementwise(function, operands)

    def _declare(self, name: str) -> AggregateVariable:
        return _Named(name, self)

    def _printed(self) -> list[str | Value]:
        return printed_parts(self.shape, self._type, self._element_at)

    def _element_at(self, index: Sequence[Index]) -> Value:
        """It takes a pass over the whole tile."""
        alone, nothing = self, values.cast(math.nan if self._type.is_float else 0, self.dtype)
        for axis, at in enumerate(index):
            later_axes = (None,) * (self.ndim - 1 - axis)
            is_there = positions(self.shape[axis])[(..., *later_axes)] == at
            alone = elementwise(values.choose, (is_there, alone, nothing))
        return alone.max() if self._type.is_float else alone.sum().astype(self.dtype)

    def __repr__(self) -> str:
        return f"a {' x '.join(map(str, self.shape))} tile of {self.dtype}"

    def __bool__(self) -> NoReturn:
        raise error(
            f"{self!r} is not a condition",
            "tile.where chooses by element, `&` and `|` join masks, and .max() tells if any holds",
        )

    def __float__(self) -> NoReturn:
        raise error(
            f"this Python function takes a number, not {self!r}",
            "the functions of T, such as T.exp, apply to each element",
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise error(f"{self!r} cannot be unpacked or looped over", "tile.map visits each element")

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __xor__, __rxor__ = _both(operator.xor)
    __lshift__, __rlshift__ = _both(operator.lshift)
    __rshift__, __rrshift__ = _both(operator.rshift)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> Tile:
        return elementwise(operator.neg, (self,))

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return elementwise(abs, (self,))

    def __invert__(self) -> Tile:
        return elementwise((lambda x: x ^ True) if self._type.is_bool else operator.invert, (self,))


def _is_whole_axis(key: object) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


def of_variable(variable: Variable) -> Tile:
    return Tile(whole(variable), variable.shape, variable.dtype)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = [set(x) - {1} for x in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(extents) > 1 for extents in axes):
        raise error(
            f"tiles of the shapes {' and '.join(map(str, shapes))} do not broadcast together",
            "reduce with keepdims=True, add an axis with [:, None], or transpose with .T",
        )
    return tuple(max(extents, default=1) for extents in axes)


def fixed(value: object) -> object:
    """A run-time number as it is now, since a formula may be evaluated later."""
    return Value(current().share(value.expr)) if isinstance(value, Value) else value


def elementwise(function: Callable[..., object], operands: Sequence[object]) -> Tile:
    tiles = [x for x in operands if isinstance(x, Tile)]
    shape, arguments = broadcast_shape(*(x.shape for x in tiles)), list(map(fixed, operands))

    def on_elements(*elements: Value) -> object:
        each = iter(elements)
        return function(*(next(each) if isinstance(x, Tile) else x for x in arguments))

    parts = [x._broadcast_to(shape) for x in tiles]
    formula = formulas.trace(on_elements, parts, [x._type for x in tiles])
    dtype = formula.result.type
    if not isinstance(dtype, DType) or dtype.lanes > 1:
        raise error(f"the elements of a tile are numbers, not {dtype}")
    is_transposed = all(x._is_transposed for x in tiles if x.shape == shape)
    return Tile(formula, shape, dtype, is_transposed=is_transposed and shape == tiles[0].shape)


class _Named(AggregateVariable):
    """A tile that has been assigned to a name."""

    def __init__(self, name: str, first: Tile) -> None:
        self._variable = Variable(name, first.shape, first._type)
        record(Compute(first.shape, self._variable, first._formula))

    def read(self) -> Tile:
        # The copy is dropped again unless the variable changes while its old value is needed.
        return of_variable(self._variable)._kept(self._variable.name)

    def store(self, value: object, *, can_rebind: bool) -> bool:
        held = of_variable(self._variable)
        if isinstance(value, Tile) and (value.shape, value._type) == (held.shape, held._type):
            record(Compute(held.shape, self._variable, value._formula))
            return True
        if can_rebind:
            return False
        is_shape = isinstance(value, Tile) and value.shape == held.shape
        raise error(
            f"`{self._variable.name}` is {held!r}, so in a run-time branch or loop it cannot "
            f"become {values.describe(value)}",
            f'start it with that type, or convert with .astype("{held.dtype}")'
            if is_shape
            else "start it with the shape that it will have, by tile.zeros or tile.full",
        )


def filled(shape: Shape, value: Numeric, dtype: DType) -> Tile:
    return Tile(formulas.constant(current().share(values.convert(value, dtype))), shape, dtype)


def positions(count: int) -> Tile:
    formula = formulas.Position(0) if count > 1 else formulas.constant(build.integer(0))
    return Tile(formula, (count,), INT32)
