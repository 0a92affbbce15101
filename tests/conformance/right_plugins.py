"""Right plugins whose rounding, or whose inputs' meaning, could raise a false alarm."""

import math

import numpy as np
from conformance.wrong_plugins import Elementwise, RowByRow

import ferrule
from ferrule import lang as T

RIGHT = []
QUICK = []  # The rest are slow tests.
FLOATS = ("float32", "float16", "bfloat16")
erf = np.vectorize(math.erf, otypes=[np.float64])


def right(quick=False):
    def register(cls):
        (QUICK if quick else RIGHT).append(creator := ferrule.plugin(namespace="right")(cls))
        return creator

    return register


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@right()
class SumBackwards(RowByRow):
    x = ferrule.Input(*FLOATS, ndim=2)

    def reduce(self, row):
        total = T.float32(0)
        for i in range(len(row)):
            total += T.float32(row[len(row) - 1 - i])
        return total

    def reference(self, x):
        return x.astype(np.float64).sum(1).astype(x.dtype)


@right(quick=True)
class SumInFloat16(SumBackwards):
    x = ferrule.Input("float16", ndim=2)

    def reduce(self, row):
        total = T.float16(0)
        for i in range(len(row)):
            total += row[i]
        return total


@right()
class Gelu(Elementwise):
    x = ferrule.Input(*FLOATS)

    def apply(self, value):  # In the input's own type.
        return value * 0.5 * (1 + T.erf(value * 0.7071067811865476))

    def reference(self, x):
        x = x.astype(np.float64)
        return x / 2 * (1 + erf(x / math.sqrt(2)))


@right()
class Elu(Elementwise):
    x = ferrule.Input(*FLOATS)
    alpha: float = 1.0

    def apply(self, value):
        return T.float32(value) if value > 0 else self.alpha * (T.exp(T.float32(value)) - 1)

    def reference(self, x):
        x = x.astype(np.float64)
        return np.where(x > 0, x, self.alpha * np.expm1(x))


@right()
class Logarithm(Elementwise):
    def apply(self, value):
        return T.log(value)

    def reference(self, x):
        return np.log(x)


@right()
class Clamp(Elementwise):
    low: float = -1.0
    high: float = 0.5

    def apply(self, value):
        return T.max(T.min(value, self.high), self.low)

    def reference(self, x):
        return np.clip(x, self.low, self.high)


@right()
class ToFloat8(Elementwise):
    result_type = "float8_e4m3fn"
    scale: float = 3.0

    def apply(self, value):
        return value * (1 / self.scale)

    def reference(self, x):
        return (x / self.scale).astype("float8_e4m3fn")


@right()
class Float8Arithmetic(Elementwise):
    x = ferrule.Input("float8_e5m2", "float8_e4m3fn")

    def apply(self, value):
        return value * 3

    def reference(self, x):
        return x.astype(np.float32) * 3


@right(quick=True)
class QuantizeByReciprocal(Elementwise):
    result_type = "int32"
    scale: float = 0.0007

    def apply(self, value):
        return T.nearbyint(value * (1 / self.scale))

    def reference(self, x):
        return np.rint(x.astype(np.float64) / self.scale).astype(np.int32)


@right()
class StepOfAProduct(Elementwise):
    def apply(self, value):
        return T.floor(value * 1000.1)

    def reference(self, x):
        return np.floor(x.astype(np.float64) * 1000.1)


@right()
class IntegersThatWrap(Elementwise):
    x = ferrule.Input("int8", "int32", "uint64")

    def apply(self, value):
        return value * 3 // 2

    def reference(self, x):
        return x * 3 // 2


@right()
class SineOfAPosition(Elementwise):
    x = ferrule.Input("int32")
    result_type = "float32"

    def apply(self, value):
        return T.sin(T.float32(value) * 0.01)

    def reference(self, x):
        return np.sin(x * 0.01)


class OverRows:
    x = ferrule.Input(*FLOATS)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        rows, width = T.prod(x.shape[:-1]), x.shape[-1]
        for row in T.parallel(rows):
            self.apply(x.view(rows, width)[row], y.view(rows, width)[row])


@right()
class Softmax(OverRows):
    def apply(self, row, result):
        top, total = T.float32(-1e30), T.float32(0)
        for i in range(len(row)):
            new = T.max(top, T.float32(row[i]))
            total = total * T.exp(top - new) + T.exp(T.float32(row[i]) - new)
            top = new
        for i in range(len(row)):
            result[i] = T.exp(T.float32(row[i]) - top) / total

    def reference(self, x):
        return softmax(x.astype(np.float32)).astype(x.dtype)


@right()
class LayerNorm(OverRows):
    epsilon: float = 1e-5

    def apply(self, row, result):
        total, squares = T.float32(0), T.float32(0)
        for i in range(len(row)):
            total += T.float32(row[i])
            squares += T.float32(row[i]) * T.float32(row[i])
        mean = total / len(row)
        factor = T.rsqrt(T.max(squares / len(row) - mean * mean, 0.0) + self.epsilon)
        for i in range(len(row)):
            result[i] = (T.float32(row[i]) - mean) * factor

    def reference(self, x):
        x = x.astype(np.float64)
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.epsilon)


@right()
class GemmWithBiasAndGelu:
    """With a tensor core's arithmetic: 16-bit operands, and float32 sums of 16 at a time."""

    a = ferrule.Input("float16", "bfloat16", ndim=2)
    b = ferrule.Input(like="a", ndim=2)
    bias = ferrule.Input(like="a", ndim=1)

    def outputs(self, a, b, bias):
        ferrule.require((a.shape[1] == b.shape[0]) & (b.shape[1] == bias.shape[0]), "shapes")
        return ferrule.TensorSpec((a.shape[0], b.shape[1]), a.dtype)

    def enqueue(self, a, b, bias, y):
        for i in T.parallel(y.size):
            row, column = divmod(i, y.shape[1])
            total = T.float32(0)
            for first in range(0, a.shape[1], 16):
                part = T.float32(0)
                for k in range(first, T.min(first + 16, a.shape[1])):
                    part += T.float32(a[row, k]) * T.float32(b[k, column])
                total += part
            z = T.float32(T.cast(total, y.dtype)) + T.float32(bias[column])
            y[row, column] = 0.5 * z * (1 + T.tanh(0.7978845608 * (z + 0.044715 * z * z * z)))

    def reference(self, a, b, bias):
        z = a.astype(np.float32) @ b.astype(np.float32) + bias.astype(np.float32)
        return (z / 2 * (1 + erf(z / math.sqrt(2)))).astype(a.dtype)


@right()
class FlashAttention:
    """It rounds its probabilities to the inputs' type, and takes powers with `ex2.approx`."""

    q = ferrule.Input("float16", "bfloat16", "float8_e4m3fn", ndim=2)
    k = ferrule.Input(like="q", ndim=2)
    v = ferrule.Input(like="q", ndim=2)
    scale: float = 0.25

    def outputs(self, q, k, v):
        ferrule.require((k.shape == v.shape) & (q.shape[1] == k.shape[1]), "the shapes differ")
        ferrule.require((k.shape[0] > 0) & (q.shape[1] <= 128), "no keys, or too wide")
        return ferrule.TensorSpec(q.shape, "float16" if q.dtype == "float16" else "bfloat16")

    def enqueue(self, q, k, v, y):
        for row in T.parallel(q.shape[0]):
            top, total = T.float32(-math.inf), T.float32(0)
            sums = T.alloc_local((128,), "float32")
            for d in range(q.shape[1]):
                sums[d] = 0.0
            for key in range(k.shape[0]):
                score, power = T.float32(0), T.float32(0)
                for d in range(q.shape[1]):
                    score += T.float32(q[row, d]) * T.float32(k[key, d])
                score *= self.scale * math.log2(math.e)
                new = T.max(top, score)
                T.ptx.ex2.approx.ftz.f32(power, score - new)
                shrink, rounded = T.exp2(top - new), T.float32(T.cast(power, q.dtype))
                top, total = new, total * shrink + power
                for d in range(q.shape[1]):
                    sums[d] = sums[d] * shrink + rounded * T.float32(v[key, d])
            for d in range(q.shape[1]):
                y[row, d] = sums[d] / total

    def reference(self, q, k, v):
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
        return softmax(q @ k.T * self.scale) @ v


@right(quick=True)
class GatherWithoutExamples:
    table = ferrule.Input("float32", ndim=1)
    indices = ferrule.Input("int32", ndim=1)

    def outputs(self, table, indices):
        return ferrule.TensorSpec(indices.shape, "float32")

    def enqueue(self, table, indices, y):
        for i in T.parallel(y.size):
            y[i] = table[indices[i]]

    def reference(self, table, indices):
        return table[indices]


@right()
class SumUpToALength:
    x = ferrule.Input("float32", ndim=2)
    lengths = ferrule.Input("int32", ndim=1)

    def outputs(self, x, lengths):
        ferrule.require(x.shape[0] == lengths.size, "each row needs a length")
        return ferrule.TensorSpec(lengths.shape, "float32")

    def enqueue(self, x, lengths, y):
        for row in T.parallel(y.size):
            total = T.float32(0)
            for i in range(T.min(lengths[row], x.shape[1])):
                total += x[row, i]
            y[row] = total

    def reference(self, x, lengths):
        return np.array([row[:n].sum() for row, n in zip(x, lengths, strict=True)])


@right()
class SineOnItsInterval(Elementwise):
    def apply(self, value):
        return value - value * value * value / 6

    def reference(self, x):
        return np.sin(x)

    @staticmethod
    def examples(rng):
        yield {}, (rng.uniform(-0.1, 0.1, 50).astype(np.float32),)


@right()
class QuadraticRank(Elementwise):
    x = ferrule.Input("float32", ndim=1)
    result_type = "int32"

    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            own, smaller = x[i], 0
            for j in range(x.size):
                smaller += x[j] < own
            y[i] = smaller

    def reference(self, x):
        return np.searchsorted(np.sort(x), x)


@right(quick=True)
class CountsUp(Elementwise):
    """Its reference does not show that the field is a count."""

    x = ferrule.Input("float64", ndim=1)
    times: int = 2

    def apply(self, value):
        count = T.float64(0)
        for _ in range(self.times):
            count += 1
        return value + count

    def reference(self, x):
        return x + max(self.times, 0)
