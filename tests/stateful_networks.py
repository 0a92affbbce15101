"""Plugins with in-place and variadic inputs, and a model of them."""

import numpy as np
from networks import model_of, node, tensor

import ferrule
from ferrule import lang as T


@ferrule.plugin(namespace="samples")
class Advance:
    """Adds a step to a state. It fails if that is done much more often than was asked."""

    state = ferrule.Input("float32", ndim=1, inplace=True)
    step = ferrule.Input("float32", ndim=1)
    limit: float = 1e30

    def outputs(self, state, step):
        ferrule.require(state.size == step.size, "each element needs a step")
        return state

    def enqueue(self, state, step):
        for i in T.parallel(state.size):
            state[i] += step[i]
            assert state[i] <= self.limit, "too far"

    @ferrule.tactic(3)
    def backwards(self, state, step):
        for i in T.parallel(state.size):
            state[state.size - 1 - i] += step[state.size - 1 - i]
            assert state[state.size - 1 - i] <= self.limit, "too far"

    @staticmethod
    def examples(rng):
        yield {}, tuple(rng.standard_normal((2, 5), np.float32))

    def reference(self, state, step):
        state += step
        return state


@ferrule.plugin(namespace="samples")
class Total:
    parts = ferrule.Input("float32", ndim=1)

    def outputs(self, *parts):
        for part in parts:
            ferrule.require(part.size == parts[0].size, "the parts must have one size")
        return parts[0]

    def enqueue(self, *parts, y):
        for i in T.parallel(y.size):
            total = T.float32(0)
            for part in parts:
                total += part[i]
            y[i] = total

    def reference(self, *parts):
        return np.sum(parts, axis=0)


def stateful_model(limit=1e30):
    """The state goes two steps on, and `total` is 2 * step and the state between them."""
    nodes = [
        node("Advance", ["state", "step"], ["between"], "first", limit=limit),
        node("Total", ["step", "between", "step"], ["total"], "total"),
        node("Advance", ["between", "step"], ["new"], "second", limit=limit),
    ]
    inputs = [tensor("state", ["n"]), tensor("step", ["n"])]
    return model_of(nodes, inputs, [tensor("new"), tensor("total")])
