"""Random kernels against NumPy. Many cases share a kernel, because compiling is the cost."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kernel_support import define, run

from ferrule import lang as T

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
ROWS = 64
few = settings(max_examples=4, phases=[Phase.generate])
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def samples(rng, name, count):
    """Random values, half of which are at the edges of the type."""
    dtype = numpy_type(name)
    if name in INTEGERS:
        info = np.iinfo(dtype)
        edges = [0, 1, 2, 3, 7, 31, 32, 33, 64, info.max, info.max - 1, info.min, info.min + 1]
        edges += [-1, -2, -7] * (info.min < 0)
        others = rng.integers(info.min, info.max, count, dtype, endpoint=True)
    else:
        info = ml_dtypes.finfo(dtype)
        edges = [0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, info.max, info.tiny / 4]
        others = (rng.normal(size=count) * 10.0 ** rng.integers(-2, 4, count)).astype(dtype)
    return np.where(rng.random(count) < 0.5, rng.choice(np.array(edges, dtype), count), others)


def convert(x, name):
    """A cast. NumPy leaves a float outside an integer's range undefined, and we saturate."""
    if name in INTEGERS and x.dtype.name in FLOATS:
        info = np.iinfo(name)
        held = [
            0 if v != v else int(max(info.min, min(info.max, v))) for v in x.astype(float).tolist()
        ]
        return np.array(held, name)
    return x.astype(numpy_type(name))


def exactly(function):
    """An operation on Python's integers, wrapped to the operands' type."""

    def apply(a, b):
        results = [function(x, y) % 2**64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        return np.array(results, np.uint64).astype(a.dtype)

    return apply


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


ON_NUMBERS = {"{} + {}": np.add, "{} - {}": np.subtract, "{} * {}": np.multiply}
ON_FLOATS = {**ON_NUMBERS, "{} / {}": np.divide}
ON_INTEGERS = {
    **ON_NUMBERS,
    "{} // {}": np.floor_divide,
    "{} % {}": np.remainder,
    "{} & {}": np.bitwise_and,
    "{} | {}": np.bitwise_or,
    "{} ^ {}": np.bitwise_xor,
    "{} << {}": np.left_shift,
    "{} >> {}": np.right_shift,
    "min({}, {})": np.minimum,
    "max({}, {})": np.maximum,
    "T.ceildiv({}, {})": exactly(lambda a, b: -(-a // b) if b else 0),
    "T.truncdiv({}, {})": exactly(truncated),
    "T.truncmod({}, {})": exactly(lambda a, b: a - truncated(a, b) * b if b else 0),
}
COMPARISONS = {"<": np.less, "<=": np.less_equal, "==": np.equal, "!=": np.not_equal}


class Expressions:
    """Makes the text of expressions, together with their values in each row."""

    def __init__(self, rng, names, *, only_constants=False):
        self.rng, self.names, self.only_constants = rng, names, only_constants
        self.inputs = {name: samples(rng, name, 2 * ROWS).reshape(2, ROWS) for name in names}

    def pick(self, items):
        return list(items)[self.rng.integers(len(items))]

    def leaf(self, name):
        kind = 0 if self.only_constants else self.rng.integers(6)
        if kind == 0:
            value = samples(self.rng, name, 1)
            text = int(value[0]) if name in INTEGERS else repr(str(float(value[0])))
            return f"T.{name}({text})", value.repeat(ROWS)
        if kind == 1:  # Its range is known, which lets the compiler use plain C++ operators.
            return f"T.{name}(row)", np.arange(ROWS).astype(numpy_type(name))
        return f"{name}_in[{kind % 2}, row]", self.inputs[name][kind % 2]

    def make(self, name, depth):
        if depth == 0:
            return self.leaf(name)
        kind = self.rng.integers(10)
        if kind == 0:
            # ml_dtypes converts wide types to bfloat16 through float32, and so rounds twice.
            sources = [x for x in self.names if name != "bfloat16" or x in FLOATS[:3]]
            text, value = self.make(self.pick(sources), depth - 1)
            return f"T.{name}({text})", convert(value, name)
        (a, x), (b, y) = self.make(name, depth - 1), self.make(name, self.rng.integers(depth))
        if kind == 1:
            return self.pick([(f"(-{a})", -x), (f"abs({a})", abs(x))])
        if kind == 2:
            compared = self.pick(self.names)
            other = self.pick(INTEGERS) if compared in INTEGERS else compared
            (p, u), (q, v) = self.leaf(compared), self.leaf(other)
            symbol = self.pick(COMPARISONS)
            holds = COMPARISONS[symbol](u, v)
            return f"({a} if not {p} {symbol} {q} else {b})", np.where(~holds, x, y)
        operations = ON_INTEGERS if name in INTEGERS else ON_FLOATS
        form = self.pick(operations)
        return f"({form.format(a, b)})", operations[form](x, y)


def check_expressions(device, maker, count):
    with np.errstate(all="ignore"):
        cases = {name: [maker.make(name, 3) for _ in range(count)] for name in maker.names}
    parameters = [f'{name}_in: T.Buffer((2, {ROWS}), "{name}")' for name in cases]
    parameters += [f'{name}_out: T.Buffer(({count}, {ROWS}), "{name}")' for name in cases]
    lines = ["@T.prim_func", f"def kernel({', '.join(parameters)}):"]
    lines += ["  T.device_entry()", f"  row = T.thread_id([{ROWS}])"]
    for name, made in cases.items():
        lines += [f"  {name}_out[{i}, row] = {text}" for i, (text, _) in enumerate(made)]
    outputs = [np.zeros((count, ROWS), numpy_type(name)) for name in cases]
    results = run(define("\n".join(lines))["kernel"], device, *maker.inputs.values(), *outputs)
    for (name, made), found in zip(cases.items(), results[len(cases) :], strict=True):
        for (text, expected), row in zip(made, found, strict=True):
            assert expected.dtype == row.dtype
            if name in FLOATS:
                row, expected = row.astype(float), expected.astype(float)
                assert (np.signbit(row) == np.signbit(expected))[expected == 0].all(), text
            np.testing.assert_array_equal(row, expected, text)


@few
@given(seeds)
def test_expressions_mean_what_numpy_says(device, rng):
    check_expressions(device, Expressions(rng, INTEGERS + FLOATS), 8)


@few
@given(seeds)
@pytest.mark.slow
def test_folded_constants_mean_the_same(device, rng):
    check_expressions(device, Expressions(rng, INTEGERS + FLOATS, only_constants=True), 20)


class Programs:
    """Makes functions that are valid both as Python on NumPy's scalars and as kernel helpers."""

    def __init__(self, rng):
        self.rng = rng

    def pick(self, *items):
        return items[self.rng.integers(len(items))]

    def value(self, names, depth=2):
        if depth == 0:
            return self.pick(
                *names, f"cells[{self.pick(*names)} % 4]", f"I({self.rng.integers(-9, 9)})"
            )
        a, b = self.value(names, depth - 1), self.value(names, self.rng.integers(depth))
        arithmetic = f"({a} {self.pick('+', '-', '*', '//', '%', '^')} {b})"
        chosen = f"({a} if {self.test(names)} else {b})"
        return self.pick(arithmetic, arithmetic, chosen, f"swap(cells, {a})")

    def test(self, names):
        a, b, c = (self.value(names, 0) for _ in range(3))
        later = self.pick(f"{c} % 2", f"swap(cells, {c}) > 0")
        return self.pick(
            f"{a} < {b}", f"{a} <= {b} < {c}", f"({a} > {b} {self.pick('and', 'or')} {later})"
        )

    def block(self, names, depth, in_loop):
        lines = []
        for _ in range(self.rng.integers(1, 4)):
            lines += self.statement(names, depth, in_loop)
        return [f"  {line}" for line in lines]

    def statement(self, names, depth, in_loop):
        kind, target = self.rng.integers(8 if depth else 4), self.pick("a", "b", "cells[1]")
        if kind < 2:
            return [f"{target} {self.pick('=', '+=', '^=')} {self.value(names)}"]
        if kind == 2:
            return [f"a, b = {self.value(names, 1)}, a"]
        if kind == 3:
            leave = self.pick("break", "continue") if in_loop else f"return {self.value(names, 1)}"
            return [f"if {self.test(names)}:", f"  {leave}"]
        if kind < 6:
            arms = [self.block(names, depth - 1, in_loop) for _ in range(2)]
            return [f"if {self.test(names)}:", *arms[0], "else:", *arms[1]]
        index = f"i{depth}"
        items = self.pick("range(a % 5)", "range(b % 7, 0, -2)", "unroll(2)", "range(3)")
        body = self.block([*names, f"I({index})"], depth - 1, True)
        after = ["else:", *self.block(names, 0, in_loop)] if kind == 7 else []
        return [f"for {index} in {items}:", *body, *after]

    def function(self, name):
        body = self.block(["a", "b"], 3, False) + self.block(["a", "b"], 2, False)
        return "\n".join([f"def {name}(a, b, cells):", *body, "  return a * I(31) + b\n"])


SWAP = "def swap(cells, new):\n  old = cells[0]\n  cells[0] = new\n  return old\n"


@few
@given(seeds)
def test_statements_mean_what_python_says(device, rng):
    names = [f"program{i}" for i in range(8)]
    source = SWAP + "".join(map(Programs(rng).function, names))
    as_python = define(source, I=np.int32, unroll=range)
    as_kernel = define(source, I=T.int32, unroll=T.unroll)
    helpers = [T.inline(as_kernel[name]) for name in names]

    @T.prim_func
    def kernel(state: T.Buffer((len(names), ROWS, 6), "int32")):
        T.device_entry()
        row = T.thread_id([ROWS])
        for i, helper in enumerate(helpers):
            mine = state[i, row]
            mine[5] = helper(mine[4], mine[5], mine)

    state = rng.integers(-20, 20, (len(names), ROWS, 6), np.int32)
    (found,) = run(kernel, device, state)
    with np.errstate(all="ignore"):
        for name, rows in zip(names, state, strict=True):
            for mine in rows:
                mine[5] = as_python[name](mine[4], mine[5], mine)
    np.testing.assert_array_equal(found, state, source)


@pytest.mark.parametrize("name", ["int8", "uint32", "float16", "float32"])
def test_vectors_work_lane_by_lane(device, name):
    operations = dict(ON_INTEGERS if name in INTEGERS else ON_FLOATS)
    operations["T.Select({0} < {1}, -{0}, {1}[2])"] = lambda a, b: np.where(
        a < b, -a, b[2::4].repeat(4)
    )
    forms = [
        eval(f"lambda a, b: {form.format('a', 'b')}", {"T": T, "min": T.min, "max": T.max})
        for form in operations
    ]

    @T.prim_func
    def kernel(x: T.Buffer((2, ROWS), name), out: T.Buffer((len(forms), ROWS), name)):
        T.device_entry()
        i = T.thread_id([ROWS // 4]) * 4
        a, b = x.vload([0, i], f"{name}x4"), x.vload([1, i], f"{name}x4")
        for row, form in enumerate(forms):
            out.vstore([row, i], form(a, b))

    x = samples(np.random.default_rng(0), name, 2 * ROWS).reshape(2, ROWS)
    _, out = run(kernel, device, x, np.zeros((len(forms), ROWS), name))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, [function(*x) for function in operations.values()])
