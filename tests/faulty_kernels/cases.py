import inspect
from typing import Any, NamedTuple

import numpy as np

from ferrule import lang as T

N = 128
Ints = T.Buffer((N,), "int32")
X = np.arange(1, N + 1, dtype=np.int32)


class Case(NamedTuple):
    name: str
    template: Any
    kind: str
    words: str  # What else the report must say.
    lines: tuple[int, ...]
    expected: np.ndarray  # What the corrected twin leaves at the start of `y`.
    may_hang: bool


CASES: list[Case] = []


def arguments():
    return X.copy(), np.zeros(N, np.int32)


def faulty(kind, words, expected, *, may_hang=False):
    def register(function):
        source, first = inspect.getsourcelines(function)
        lines = tuple(first + i for i, line in enumerate(source) if line.endswith("# fault\n"))
        template, result = T.jit(function), np.ravel(expected)
        CASES.append(Case(function.__name__, template, kind, words, lines, result, may_hang))
        return template

    return register
