"""Plugins that are wrong in one way each, which `words` finds in the report."""

from typing import Literal

import numpy as np

import ferrule
from ferrule import lang as T

WRONG = []
QUICK = []  # The rest are slow tests.


def wrong(words, quick=False):
    def register(cls):
        cls.words = words
        (QUICK if quick else WRONG).append(creator := ferrule.plugin(namespace="wrong")(cls))
        return creator

    return register


class Elementwise:
    result_type = None

    def outputs(self, x):
        return ferrule.TensorSpec(x.shape, self.result_type or x.dtype)

    def enqueue(self, x, y):
        source, target = x.view(-1), y.view(-1)
        for i in T.parallel(x.size):
            target[i] = T.cast(self.apply(source[i]), y.dtype)

    def apply(self, value):
        return value

    def reference(self, x):
        return x


class RowByRow:
    """One result for each row."""

    x = ferrule.Input("float32", ndim=2)
    result_type = None

    def outputs(self, x):
        ferrule.require(x.shape[1] > 0, "a row cannot be empty")
        return ferrule.TensorSpec((x.shape[0],), self.result_type or x.dtype)

    def enqueue(self, x, y):
        for row in T.parallel(x.shape[0]):
            y[row] = T.cast(self.reduce(x[row]), y.dtype)


# What a tolerance could swallow.


@wrong("is 0.0, not", quick=True)
class Float8Zeros(Elementwise):
    result_type = "float8_e5m2"

    def apply(self, value):
        return 0.0


@wrong("reference")
class Float8OneStepUp(Elementwise):
    x = ferrule.Input("float8_e5m2")

    def apply(self, value):
        return T.float32(value) * 1.25


@wrong("not so many")
class Float8Truncated(Elementwise):
    result_type = "float8_e4m3fn"

    def apply(self, value):
        return T.reinterpret("float32", T.reinterpret("int32", value) & -(1 << 20))


@wrong("reference")
class Float8SumIsZero:
    a = ferrule.Input("float8_e5m2", ndim=1)
    b = ferrule.Input(like="a", ndim=1)

    def outputs(self, a, b):
        ferrule.require(a.size == b.size, "the sizes differ")
        return a

    def enqueue(self, a, b, y):
        for i in T.parallel(a.size):
            y[i] = T.cast(0.0, y.dtype)

    def reference(self, a, b):
        return a + b


@wrong("reference")
class Float8InputsScaled(Elementwise):
    x = ferrule.Input("float8_e4m3fn")
    result_type = "float32"

    def apply(self, value):
        return T.float32(value) * 1.03


@wrong("reference")
class Float8SubnormalsFlushed(Elementwise):
    x = ferrule.Input("float8_e4m3fn")
    result_type = "float32"

    def apply(self, value):
        return T.float32(value) if abs(T.float32(value)) >= 2.0**-6 else 0.0


@wrong("not so many", quick=True)
class Bfloat16TwoPercentOff(Elementwise):
    x = ferrule.Input("bfloat16")

    def apply(self, value):
        return T.float32(value) * 1.02


@wrong("reference")
class Bfloat16LeakLost(Elementwise):
    x = ferrule.Input("bfloat16")

    def apply(self, value):
        return T.max(T.float32(value), 0.0)

    def reference(self, x):
        return np.where(x > 0, x, 0.01 * x.astype(np.float32))


@wrong("reference")
class SmallValuesFlushed(Elementwise):
    def apply(self, value):
        return value if abs(value) > 5e-5 else 0.0


@wrong("reference")
class HiddenBehindAMask(Elementwise):
    def apply(self, value):
        return value * 2 if value > 1 else -1e9

    def reference(self, x):
        return np.where(x > 1, x, -1e9)


@wrong("reference")
class SmallRowLost(Elementwise):
    x = ferrule.Input("float16", ndim=2)

    def enqueue(self, x, y):
        for row in T.parallel(x.shape[0]):
            for i in range(x.shape[1]):
                y[row, i] = T.float16(T.float32(x[row, i]) * (1.0 if row else 0.0))

    def reference(self, x):
        return x * np.where(np.arange(len(x)), 1, 1e-3)[:, None]

    @staticmethod
    def examples(rng):
        yield {}, (rng.uniform(1, 2, (20, 20)).astype(np.float16),)


@wrong("reference")
class Bfloat16SumLosesItsLastTerm(RowByRow):
    x = ferrule.Input("bfloat16", ndim=2)

    def reduce(self, row):
        total = T.float32(0)
        for i in range(len(row) - (len(row) > 1024)):
            total += T.float32(row[i])
        return total

    def reference(self, x):
        return x.astype(np.float32).sum(1)


@wrong("reference")
class Float64ThroughFloat32(Elementwise):
    x = ferrule.Input("float64")

    def apply(self, value):
        return T.float32(value)


# What tame values hide.


@wrong("negative values", quick=True)
class TruncatingHalf(Elementwise):
    x = ferrule.Input("int32")

    def apply(self, value):
        return T.truncdiv(value, 2)

    def reference(self, x):
        return x // 2


@wrong("wide values")
class Int32ThroughFloat32(Elementwise):
    x = ferrule.Input("int32")

    def apply(self, value):
        return T.float32(value)


@wrong("extreme values")
class Int64ThroughFloat64(Elementwise):
    x = ferrule.Input("int64")

    def apply(self, value):
        return T.float64(value)


@wrong("wide values")
class UnsignedAsSigned(Elementwise):
    x = ferrule.Input("uint8")

    def apply(self, value):
        return T.int8(value) >> 1

    def reference(self, x):
        return x >> 1


@wrong("reference")
class SumInInt16(RowByRow):
    x = ferrule.Input("int8", ndim=2)
    result_type = "int32"

    def reduce(self, row):
        total = T.int16(0)
        for i in range(len(row)):
            total += row[i]
        return total

    def reference(self, x):
        return x.sum(1)


@wrong("large values")
class UnstableLogSumExp(RowByRow):
    def reduce(self, row):
        total = T.float32(0)
        for i in range(len(row)):
            total += T.exp(row[i])
        return T.log(total)

    def reference(self, x):
        return np.logaddexp.reduce(x, 1)


@wrong("extreme negative values")
class MaximumFromALargeNumber(RowByRow):
    def reduce(self, row):
        best = T.float32(-1e30)
        for i in range(len(row)):
            best = T.max(best, row[i])
        return best

    def reference(self, x):
        return x.max(1)


@wrong("reference")
class LastOfEqualMaxima(RowByRow):
    result_type = "int32"

    def reduce(self, row):
        best = T.int64(0)
        for i in range(len(row)):
            if row[i] >= row[best]:
                best = i
        return best

    def reference(self, x):
        return x.argmax(1)


@wrong("extreme values")
class FloorThroughInt32(Elementwise):
    def apply(self, value):
        return T.int32(T.floor(value))

    def reference(self, x):
        return np.floor(x)


@wrong("round values")
class HalvesRoundedUp(Elementwise):
    def apply(self, value):
        return T.floor(value + 0.5)

    def reference(self, x):
        return np.rint(x)


@wrong("reference")
class QuantizesWithoutSaturating(Elementwise):
    result_type = "int8"

    def apply(self, value):
        return T.int32(T.nearbyint(value))

    def reference(self, x):
        return np.clip(np.rint(x), -128, 127)


@wrong("reference")
class IncludesItsThreshold(Elementwise):
    threshold: float = 0.3

    def apply(self, value):
        return value if value >= self.threshold else 0.0

    def reference(self, x):
        return np.where(x > self.threshold, x, 0)

    @staticmethod
    def examples(rng):
        yield {}, (rng.random(9, np.float32),)


# What a plugin accepts, and its defaults do not show.


@wrong("alpha=", quick=True)
class IgnoresAlpha(Elementwise):
    alpha: float = 1.0

    def reference(self, x):
        return x * self.alpha


@wrong("alpha=-")
class IgnoresAlphasSign(IgnoresAlpha):
    def apply(self, value):
        return value * abs(self.alpha)


@wrong("epsilon=")
class FixesEpsilon(Elementwise):
    epsilon: float = 1e-12

    def apply(self, value):
        return value / (abs(value) + 1 + 1e-12)

    def reference(self, x):
        return x / (abs(x) + 1 + self.epsilon)


@wrong("count=")
class IgnoresAnInteger(Elementwise):
    count: int = 0

    def reference(self, x):
        return x + self.count


@wrong("mode='negate'", quick=True)
class IgnoresAString(Elementwise):
    mode: str = "copy"

    def reference(self, x):
        return -x if self.mode == "negate" else x


@wrong("terms=")
class IgnoresAListsEnd(Elementwise):
    terms: list[float] = ferrule.field(default=(1.0, 0.0))

    def enqueue(self, x, y):
        first, second = self.terms[0], self.terms[1]
        for i in T.parallel(x.size):
            y.view(-1)[i] = x.view(-1)[i] * first + second

    def reference(self, x):
        return x * self.terms[0] + self.terms[1] + sum(self.terms[2:])


@wrong("bias=")
class IgnoresAnEmptyArray(Elementwise):
    bias: ferrule.Array[np.float32] = ferrule.field(default=())

    def reference(self, x):
        return x + self.bias if self.bias.size else x


@wrong("reference")
class IgnoresTwoFieldsTogether(Elementwise):
    is_shifted: bool = False
    shift: float = 0.0

    def reference(self, x):
        return x + self.shift * self.is_shifted


@wrong("float16")
class WrongForOneTypeAndLiteral(Elementwise):
    x = ferrule.Input("float32", "float16")
    mode: Literal["copy", "negate"] = "copy"

    def apply(self, value):
        return -value if self.mode == "negate" and value.dtype == "float32" else value

    def reference(self, x):
        return -x if self.mode == "negate" else x


@wrong("beta=")
class IgnoresAnOptionalInputsFactor:
    beta: float = 1.0

    def outputs(self, x, z=None):
        if z is not None:
            ferrule.require(z.shape == x.shape, "the shapes differ")
        return x

    def enqueue(self, x, z, y):
        for i in T.parallel(x.size):
            y.view(-1)[i] = x.view(-1)[i] + (0.0 if z is None else z.view(-1)[i])

    def reference(self, x, z=None):
        return x if z is None else x + self.beta * z


@wrong("reference", quick=True)
class AssumesRankTwo(Elementwise):
    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            y.view(-1)[i] = x.view(-1)[i] + i % x.shape[1]

    def reference(self, x):
        return x + np.arange(x.shape[-1])


@wrong("shape [")
class AssumesASquareShapeInput:
    x = ferrule.Input("float32", ndim=1)
    shape = ferrule.ShapeInput(2)

    def outputs(self, x, shape):
        return ferrule.TensorSpec(shape, "int64")

    def enqueue(self, x, y):
        for i in T.parallel(y.size):
            y.view(-1)[i] = i // y.shape[0]

    def reference(self, x, shape):
        return np.indices(shape)[0]


@wrong("66013")
class IndexesIn16Bits(Elementwise):
    x = ferrule.Input("float32", ndim=1)

    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            y[i] = x[T.uint16(i)]


@wrong("reference")
class WrongOnlyInInnerTiles(Elementwise):
    x = ferrule.Input("float32", ndim=2)

    def enqueue(self, x, y):
        for row in T.parallel(x.shape[0]):
            for i in range(x.shape[1]):
                y[row, i] = x[row, i % 32 if row >= 32 else i]

    @staticmethod
    def examples(rng):
        yield {}, (rng.random((4, 5), np.float32),)


@wrong("reference")
class AssumesTheExamplesWidth:
    x = ferrule.Input("float32", ndim=1)
    gain: ferrule.Array[np.float32]

    def outputs(self, x):
        ferrule.require(x.size == self.gain.size, "each element needs a gain")
        return x

    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            y[i] = x[i] * self.gain[i % 256]

    def reference(self, x):
        return x * self.gain

    @staticmethod
    def examples(rng):
        yield {"gain": rng.random(200, np.float32)}, (rng.random(200, np.float32),)


@wrong("offset=4294967303", quick=True)
class CutsAFieldTo32Bits(Elementwise):
    x = ferrule.Input("int64")
    offset: int = 7

    def apply(self, value):
        return value + T.int32(self.offset)

    def reference(self, x):
        return x + self.offset


@ferrule.plugin(namespace="wrong")
class TakesOneElement(Elementwise):
    def enqueue(self, x, y):
        assert x.size == 1
        source, target = x.view(-1), y.view(-1)
        for i in T.parallel(1):
            target[i] = source[i]
