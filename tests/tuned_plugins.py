"""A plugin whose tactics differ greatly in speed, and tell which of them ran."""

import numpy as np

import ferrule
from ferrule import lang as T


@ferrule.tune(ferrule.Config(TURNS=20_000), ferrule.Config(TURNS=2))
@T.jit
def dawdle(x: T.Buffer(("n",)), y: T.Buffer(("n",)), turns: T.Buffer, TURNS: T.constexpr):
    for i in T.parallel(x.size):
        value = x[i]
        for _ in range(TURNS):
            value = T.sqrt(value * value)
        y[i] = value
        if i == 0:
            turns[0] = TURNS


@ferrule.plugin(namespace="tuned")
class Magnitude:
    def outputs(self, x):
        return x, ferrule.TensorSpec((1,), "int32")

    def enqueue(self, x, y, turns):
        dawdle(x, y, turns)


def slow_and_quick():
    """The ids of the two configurations. Tactic 0 is the slow one too."""
    return Magnitude().tactics(np.zeros(1, np.float32), device="cpu")[1:]
