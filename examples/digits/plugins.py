"""The digits network's own plugins: an activation, and the choice of the best class."""

import numpy as np

import ferrule
from ferrule import lang as T

BLOCK = 128


@T.prim_func
def silu(x: T.Buffer(("n",), "float32"), y: T.Buffer(("n",), "float32")):
    n = x.shape[0]
    T.device_entry()
    block = T.cta_id([T.ceildiv(n, BLOCK)])
    thread = T.thread_id([BLOCK])
    i = block * BLOCK + thread
    if i < n:
        y[i] = x[i] / (1.0 + T.exp(-x[i]))


@ferrule.plugin(namespace="digits")
class Silu:
    """x * sigmoid(x), for each element."""

    def outputs(self, x):
        return ferrule.TensorSpec(x.shape, x.dtype)

    def enqueue(self, x, y):
        silu(x.view(-1), y.view(-1))

    def reference(self, x):
        return x / (1 + np.exp(-x))


@T.prim_func
def best_class(
    scores: T.Buffer(("rows", "classes"), "float32"), best: T.Buffer(("rows",), "int32")
):
    rows, classes = scores.shape
    T.device_entry()
    block = T.cta_id([T.ceildiv(rows, BLOCK)])
    thread = T.thread_id([BLOCK])
    row = block * BLOCK + thread
    if row < rows:
        winner = 0
        for candidate in range(1, classes):
            if scores[row, candidate] > scores[row, winner]:
                winner = T.int32(candidate)
        best[row] = winner


@ferrule.plugin(namespace="digits")
class BestClass:
    """The position of each row's highest score."""

    scores = ferrule.Input("float32", ndim=2)

    def outputs(self, scores):
        ferrule.require(scores.shape[1] > 0, "there must be a class to choose")
        return ferrule.TensorSpec((scores.shape[0],), "int32")

    def enqueue(self, scores, best):
        best_class(scores, best)

    def reference(self, scores):
        return scores.argmax(axis=1).astype(np.int32)
