"""Generates tile kernels from a seed. Their numbers are small integers, so results are exact."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
from kernel_support import define
from tile.forms import small

from ferrule import tile

_FACTOR_TYPES = (*["float16"] * 4, "bfloat16", "float32", "int8", "float8_e4m3fn", "float8_e5m2")
_LARGEST = 1 << 20  # Of any element.
_INPUT = 4  # No loaded element is larger. The narrowest float holds every integer up to 8.
_CARRIED = 5000  # A variable that is assigned again stays below this.
_MOST_OUTPUTS = 6


@dataclass(frozen=True)
class _Term:
    """A float32 tile, with a bound on the size of its elements."""

    text: str
    shape: tuple[int, ...]
    bound: int


def _wrapped(term, most):
    """Unlike clamping, a remainder lets every wrong element show."""
    if term.bound <= most:
        return term
    text = f"({term.text}.astype('int32') % {2 * most - 1} - {most - 1}).astype('float32')"
    return _Term(text, term.shape, most)


class Program:
    """Each tile of the grid computes from `a`, `b`, `c` and `rows`, and has planes of `out`."""

    def __init__(self, seed):
        self._random = choose = random.Random(seed)
        self._seed, self._lines, self._depth, self._names = seed, [], 2, 0
        self._variables, self._indices, self._outputs = [], ["m", "n"], 0
        self._multiplies = choose.random() < 0.75
        self._dtype = choose.choice(_FACTOR_TYPES)
        if not self._multiplies:
            self._warps = choose.choice([1, 2, 3, 4, 8, 16])
            self._extents = choose.sample([1, 2, 3, 5, 8, 12, 16, 20, 32, 64], 3)
        else:
            self._warps = choose.choice([1, 2, 3, 4, 4, 4, 4, 8, 8, 12, 16])
            sizes = [64, 64, 32, 128 if self._warps in (8, 16) else 64] if self._warps > 3 else [32]
            sizes += [16, 48] * (np.dtype(self._dtype).itemsize > 1 and self._warps <= 4)
            self._extents = [choose.choice(sizes) for _ in range(3)]
            if self._warps % 4 == 0 and choose.random() < 0.6:
                self._extents = [64, 64, 64]
        stages = choose.choice([None, None, 1, 2, 3])
        for _ in range(2):
            self._define()
        self._block(choose.randint(2, 4))
        for variable in self._variables[::-1]:
            self._output(variable)
        self.source = "\n".join(
            [
                "@T.jit",
                "def kernel(a: T.Buffer, b: T.Buffer, c: T.Buffer, rows: T.Buffer, out: T.Buffer,"
                " turns: T.int32):",
                "    for m, n in tile.blocks((2 * 16, out.shape[1] * 16), (16, 16),"
                f" warps={self._warps}, stages={stages}):",
                *self._lines,
            ]
        )

    @property
    def kernel(self):
        return define(self.source, tile=tile)["kernel"]

    def calls(self):
        """One whose rows are aligned, and one that is ragged all round."""
        side = max(self._extents)
        for height, width, columns, turns in (
            (side + 72, side // 16 * 16 + 64, 3, 3),
            (37, 43, 1, 2),
        ):
            a, b = (small((height, width), self._dtype, self._seed + i) for i in range(2))
            c = small((height, width), "float32", self._seed + 2)
            rows = np.random.default_rng(self._seed).integers(-2, height + 2, 200).astype("int32")
            out = small((2, columns, self._outputs, side, side + (columns == 1)))
            yield a, b, c, rows, out, turns

    def _emit(self, line):
        self._lines.append("    " * self._depth + line)

    def _name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def _chance(self, probability):
        return self._random.random() < probability

    def _start(self):
        terms = self._random.sample(self._indices, self._random.randint(0, 1))
        terms += self._indices[2:][-1:] * self._chance(0.7)
        return " + ".join([*terms, str(self._random.choice([0, 0, 0, 0, 0, 16, -16, 3, -5]))])

    def _load(self, buffer, shape):
        if self._chance(0.4):
            return self._plain_load(buffer, shape[::-1]) + ".T"
        return self._plain_load(buffer, shape)

    def _plain_load(self, buffer, shape):
        row, fill = self._start(), self._random.choice([""] * 9 + [", fill=2"])
        if self._chance(0.12):
            row = f"tile.load(rows, {row}, {shape[0]})"
            if self._variables and self._chance(0.3):
                row += f" + {self._term((shape[0], 1), 0).text}.astype('int32').sum(axis=1) % 2"
        if self._chance(0.1):
            return f"tile.load({buffer}.permute(1, 0), ({row}, {self._start()}), {shape}{fill})"
        return f"tile.load({buffer}, ({row}, {self._start()}), {shape}{fill})"

    def _factor(self, shape, depth):
        if self._chance(0.7):
            return self._load(self._random.choice("ab"), shape)
        return f"{_wrapped(self._term(shape, depth), _INPUT).text}.astype('{self._dtype}')"

    def _product(self, shape, depth):
        inner = self._random.choice(self._extents)
        left, right = self._factor((shape[0], inner), depth), self._factor((inner, shape[1]), depth)
        return _Term(f"({left} @ {right}).astype('float32')", shape, inner * _INPUT**2)

    def _leaf(self, shape):
        known = [x for x in self._variables if x.shape == shape]
        known += [
            _Term(f"{x.text}.T", shape, x.bound) for x in self._variables if x.shape == shape[::-1]
        ]
        if known and self._chance(0.75):
            return self._random.choice(known)
        if self._chance(0.15):
            rows, columns = (f"tile.arange({extent})" for extent in shape)
            text = f"({rows}[:, None] * 2 - {columns} + {self._start()})"
            return _Term(f"{text}.astype('float32')", shape, 1000)
        return _Term(
            f"{self._load(self._random.choice('abcc'), shape)}.astype('float32')", shape, _INPUT
        )

    def _term(self, shape, depth):
        kind, deeper = self._random.random(), depth - 1
        if depth <= 0:
            return self._leaf(shape)
        if 1 in shape and kind < 0.7:
            return self._reduction(shape, deeper)
        if self._multiplies and 1 not in shape and kind < 0.35:
            return self._product(shape, deeper)
        if kind < 0.45:
            turned = self._term(shape[::-1], deeper)
            return replace(turned, text=f"{turned.text}.T", shape=shape)
        part = self._random.choice([shape, shape, (shape[0], 1), (1, shape[1])])
        x, y = (_wrapped(self._term(each, deeper), _LARGEST // 2) for each in (shape, part))
        if kind < 0.55:
            x, y = _wrapped(x, 1000), _wrapped(y, 1000)
            return _Term(f"({y.text} * {x.text})", shape, x.bound * y.bound)
        form = self._random.choice(
            [
                "({} + {})",
                "({1} + {0})",
                "({} - {})",
                "T.max({}, {})",
                "tile.where({1} > 0, {0}, 1)",
            ]
        )
        return _Term(form.format(x.text, y.text), shape, x.bound + y.bound)

    def _reduction(self, shape, depth):
        whole = tuple(self._random.choice(self._extents) if x == 1 else x for x in shape)
        axes = tuple(axis for axis, extent in enumerate(shape) if extent == 1)
        count = math.prod(whole) // math.prod(shape)
        term = _wrapped(self._term(whole, depth), _LARGEST // count)
        kind = self._random.choice(["sum", "sum", "max", "min"])
        text = f"{term.text}.{kind}(axis={axes}, keepdims=True)"
        return _Term(text, shape, term.bound * (count if kind == "sum" else 1))

    def _define(self):
        shape = tuple(self._random.choice([*self._extents * 3, 1]) for _ in range(2))
        term, name = (
            _wrapped(self._term(shape, self._random.randint(0, 2)), _CARRIED),
            self._name("v"),
        )
        self._emit(f"{name} = {term.text}")
        # Products may be added to it in loops, with no remainder in between.
        self._variables.append(_Term(name, shape, _LARGEST // 2))

    def _assign(self):
        target = self._random.choice(self._variables)
        twins = [x for x in self._variables if x.shape == target.shape and x is not target]
        if twins and self._chance(0.2):
            other = self._random.choice(twins).text
            self._emit(f"{target.text}, {other} = {other}, {target.text}")
        elif self._multiplies and 1 not in target.shape and self._chance(0.6):
            self._emit(f"{target.text} += {self._product(target.shape, 0).text}")
        else:
            self._emit(f"{target.text} = {_wrapped(self._term(target.shape, 2), _CARRIED).text}")

    def _shared_factor(self):
        """One load that is multiplied twice, or by itself, or is also added."""
        target, name = self._random.choice(self._variables), self._name("f")
        if not self._multiplies or 1 in target.shape:
            return
        rows, columns = target.shape
        self._emit(f"{name} = {self._load('a', (rows, columns))}")
        if self._chance(0.5):
            self._statement()
        uses = [f"{name} @ {self._factor((columns, columns), 0)}", name]
        uses += [f"{self._factor((rows, rows), 0)} @ {name}"]
        uses += [f"{name} @ {name}", f"{name}.T @ {name}"] * (rows == columns)
        for use in self._random.sample(uses, 2):
            self._emit(f"{target.text} += ({use}).astype('float32')")

    def _output(self, term):
        if self._outputs < _MOST_OUTPUTS:
            function = "atomic_add" if self._chance(0.15) else "store"
            row, column = (self._random.choice([0] * 8 + [-3, 8]) for _ in range(2))
            corner = f"(m // 16, n // 16, {self._outputs}, {row}, {column})"
            self._emit(f"tile.{function}(out, {corner}, {term.text})")
            self._outputs += 1

    def _condition(self):
        if self._chance(0.2):
            return f"T.int32({self._random.choice(self._variables).text}.max()) % 2 == 0"
        return f"({self._indices[-1]} + {self._random.choice(self._indices)} // 2) % 48 < 20"

    def _nested(self, header, index=None, first=None):
        self._emit(header)
        variables, indices = list(self._variables), list(self._indices)
        self._indices += [index] * bool(index)
        self._depth += 1
        if first:
            self._emit(first)
        self._assign()
        self._block(self._random.randint(0, 2))
        self._depth -= 1
        self._variables, self._indices = variables, indices

    def _loop(self):
        index, kind = self._name("k"), self._random.random()
        if kind < 0.15:
            self._emit(f"{index} = 0")
            self._nested(f"while {index} < turns * 16:", index, f"{index} += 16")
            return
        ranges = ["range(0, turns * 16, 16)"] * 4
        ranges += ["range(turns * 16, 0, -16)", "range(0, m * 3, 16)", "T.unroll(0, 32, 16)"]
        self._nested(f"for {index} in {self._random.choice(ranges)}:", index)

    def _statement(self):
        kind, can_nest = self._random.random(), self._depth < 4 and len(self._lines) < 12
        if can_nest and kind < (0.5 if self._depth == 2 else 0.15):
            self._loop()
        elif can_nest and kind < (0.6 if self._depth == 2 else 0.3):
            self._nested(f"if {self._condition()}:")
            if self._chance(0.4):
                self._nested("else:")
        elif self._chance(0.2 if self._indices[2:] else 0.03):
            jump = self._random.choice(["continue", "break"]) if self._indices[2:] else "continue"
            self._emit(f"if {self._condition()}: {jump}")
        elif self._chance(0.1):
            self._output(self._random.choice(self._variables))
        else:
            self._random.choice([self._define, self._assign, self._shared_factor])()

    def _block(self, count):
        for _ in range(count):
            self._statement()
