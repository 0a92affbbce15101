"""Plugins for the parts of the adapter that `sample_plugins` does not reach."""

import numpy as np

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T


@ferrule.plugin(namespace="samples")
class Requantize:
    """INT8 in and out, with TensorRT's scales."""

    x = ferrule.Input("int8", ndim=1)
    x_scale: float = 1.0
    y_scale: float = 1.0

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            y[i] = T.int8(T.float32(x[i]) * self.x_scale / self.y_scale)


@ferrule.plugin(name="Wide_TRT", version="7")
class Wide:
    """A legacy key, and fields of the types that TensorRT's parser cannot deliver as they are."""

    big: int = 0
    exact: np.float64 = 0.0
    flag: bool = False
    codes: ferrule.Array[np.uint8] = (0,)
    offsets: ferrule.Array[np.int64] = (0,)
    sizes: list[int] = (1,)
    label: str = ""

    def outputs(self, x):
        return TensorSpec((1,), "int64")

    def enqueue(self, x, y):
        for _ in T.parallel(1):
            y[0] = self.big + self.codes[0] + self.offsets[0]


@ferrule.plugin(namespace="samples")
class Blend:
    """Its last input can be there without the one before it."""

    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x, plus=None, times=None):
        return x

    def enqueue(self, x, plus, times, y):
        for i in T.parallel(x.size):
            total = x[i] if plus is None else x[i] + plus.view(-1)[0]
            y[i] = total if times is None else total * times.view(-1)[0]


@ferrule.plugin(namespace="samples")
class FirstPositive:
    """A shape input that only an upper bound depends on."""

    x = ferrule.Input("float32", ndim=1)
    most = ferrule.ShapeInput(1)

    def outputs(self, x, most):
        count = ferrule.size_tensor(upper=most[0])
        return TensorSpec((count,)), count

    def enqueue(self, x, values, count):
        for _ in T.parallel(1):
            found = 0
            for i in range(x.size):
                if x[i] > 0:
                    values[found] = x[i]
                    found += 1
            count[()] = found


@ferrule.plugin(namespace="samples")
class Reorder:
    """y[order] = x. Its prepare step refuses noise, and with `first` set any likely stand-in."""

    x = ferrule.Input("float32", ndim=1)
    order: ferrule.Array[np.int32]
    first: int = -1

    def outputs(self, x):
        ferrule.require(x.size == self.order.size, "x and order differ in length")
        return x

    @ferrule.prepare
    def places(self):
        places = ferrule.workspace((self.order.size,), "int32")
        for i in T.parallel(self.order.size):
            assert 0 <= self.order[i] < self.order.size, "order is no permutation"
            assert i == 0 or self.order[i] != self.order[0], "order is no permutation"
            assert self.first < 0 or self.order[0] == self.first, "order starts wrongly"
            places[i] = self.order[i]
        return places

    def enqueue(self, x, y):
        places = self.places
        for i in T.parallel(x.size):
            y[places[i]] = x[i]

    @ferrule.tactic(3)
    def unless_negative(self, x, y):
        for i in T.parallel(x.size):
            assert x[i] >= 0, "x is negative"
        self.enqueue(x, y)


@ferrule.plugin(namespace="samples")
class Shares:
    """Shapes that divide by an extent, and a count that no extent uses."""

    x = ferrule.Input("float32", ndim=2)

    def outputs(self, x):
        rows, columns = x.shape
        shape = rows // columns, T.ceildiv(rows, columns), max(rows // (columns - 2), 0)
        return TensorSpec(shape), ferrule.size_tensor(upper=x.size)

    def enqueue(self, x, y, count):
        flat = y.view(-1)
        for i in T.parallel(y.size):
            flat[i] = 0
        for _ in T.parallel(1):
            count[()] = x.size


@ferrule.plugin(namespace="samples")
class Accumulate:
    """total += x, in place. To TensorRT `total` is input 1, since shape inputs are apart."""

    length = ferrule.ShapeInput(1)
    x = ferrule.Input("float32", ndim=1)
    total = ferrule.Input("float32", ndim=1, inplace=True)

    def outputs(self, length, x, total):
        ferrule.require(x.size == total.size, "x and total differ in length")
        return TensorSpec((length[0],)), total

    def enqueue(self, x, total, ones):
        flat = ones.view(-1)
        for i in T.parallel(ones.size):
            flat[i] = 1
        for i in T.parallel(x.size):
            total[i] += x[i]

    @ferrule.tactic(2)
    def again(self, x, total, ones):
        self.enqueue(x, total, ones)

    def reference(self, length, x, total):
        return np.ones(length[0], np.float32), total + x

    @staticmethod
    def examples(rng):
        yield {}, (np.int64([2]), *rng.standard_normal((2, 3), np.float32))


@ferrule.plugin(namespace="samples")
class Join:
    """Its parts end to end, plus `shift` and `plus`. Other inputs come before and after."""

    parts = ferrule.Input("float32", "int32")
    shift: ferrule.Array[np.float32] = (0,)

    def outputs(self, plus=None, *parts):
        if plus is not None:
            ferrule.require(plus.size == 1, "plus holds one number")
        return TensorSpec((sum(part.size for part in parts),))

    def enqueue(self, plus, *parts, y):
        start = T.int64(0)
        for part in parts:
            flat = part.view(-1)
            for i in T.parallel(flat.size):
                value = T.float32(flat[i]) + self.shift[0]
                y[start + i] = value if plus is None else value + plus.view(-1)[0]
            start += flat.size

    def validate(self):
        ferrule.require(self.shift.size == 1, "shift holds one number")

    def reference(self, plus=None, *parts):
        joined = np.concatenate([part.ravel() for part in parts]).astype(np.float32) + self.shift
        return joined if plus is None else joined + plus.flat[0]
