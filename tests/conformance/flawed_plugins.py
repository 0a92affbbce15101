"""Plugins for `ferrule check` to judge."""

import numpy as np

import ferrule
from ferrule import lang as T

print("a plugin file may print")


class Scaling:
    factor: float = ferrule.field(default=2.0, name="scaleBy")

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        source, target = x.view(-1), y.view(-1)
        for i in T.parallel(x.size):
            target[i] = source[i] * self.factor

    def reference(self, x):
        return x * self.factor


@ferrule.plugin(namespace="flawed")
class Sound(Scaling):
    @staticmethod
    def examples(rng):
        yield {"factor": 3.0}, (rng.random((2, 5), np.float32),)


@ferrule.plugin(namespace="flawed")
class SlightlyOff(Scaling):
    def reference(self, x):
        return x * self.factor * 1.001


@ferrule.plugin(namespace="flawed")
class Tolerated(Scaling):
    tolerance = 0.01

    def reference(self, x):
        x.max()  # It raises for an empty input.
        return x * self.factor * 1.001


@T.prim_func
def scale_in_whole_blocks(x: T.Buffer(("n",)), y: T.Buffer(("n",)), factor: T.float32):
    T.device_entry()
    i = T.cta_id([T.ceildiv(x.shape[0], 2)]) * 2 + T.thread_id([2])
    y[i] = x[i] * factor


@ferrule.plugin(namespace="flawed")
class OddSizesOverrun(Scaling):
    x = ferrule.Input("float32", ndim=1)

    @ferrule.tactic(4)
    def in_whole_blocks(self, x, y):
        scale_in_whole_blocks(x, y, self.factor)


@ferrule.plugin(namespace="flawed")
class BoundTooLow:
    def outputs(self, x):
        return ferrule.size_tensor(upper=100)

    def enqueue(self, x, count):
        for _ in T.parallel(1):
            count[()] = x.size


@ferrule.plugin(namespace="flawed")
class GpuOnly(Scaling):
    code = "__device__ float twice(float v) { return __fadd_rn(v, v); }"

    def enqueue(self, x, y):
        source, target = x.view(-1), y.view(-1)
        for i in T.parallel(x.size):
            target[i] = self.twice(source[i]) * (self.factor / 2)

    def twice(self, value):
        return T.cuda.func_call("twice", value, source_code=self.code, return_type="float32")


@ferrule.plugin(namespace="flawed")
class GpuOnlyAndMisspelt(GpuOnly):
    code = "__device__ float twice(float v) { return __fadd_nr(v, v); }"


@ferrule.plugin(namespace="flawed")
class GpuOnlyOnAGpu(GpuOnly):
    def twice(self, value):
        if ferrule.target().device == "cpu":
            return value * 2
        return T.cuda.func_call("twice", value, source_code=self.code, return_type="float32")


@ferrule.plugin(namespace="flawed")
class NeedsWeights(Scaling):
    weights: ferrule.Array[np.float32]


@ferrule.plugin(namespace="flawed")
class BadExamples(Scaling):
    @staticmethod
    def examples(rng):
        yield np.zeros(3)
