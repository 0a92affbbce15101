"""The same source, as a kernel and as plain Python: it means the same, or it is refused."""

import collections
import enum
import functools
import itertools
import math
import random
import textwrap
import types

import numpy as np
import pytest
from kernel_support import define, run

from ferrule import KernelError
from ferrule import lang as T

OBJECTS = """\
table, items, seen = {"a": 1}, [1, 2, 3], {1}
nested = {"rows": [[1], [2]]}
array, raw = np.arange(4), bytearray(2)
queue, counts = collections.deque([1, 2]), collections.defaultdict(int)
numbers, counter, cycle = iter(range(99)), itertools.count(), itertools.cycle([1, 2, 3])
squares = (k * k for k in range(99))
generator, legacy, chooser = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
settings = types.ModuleType("settings")
settings.level = 1
calls = 0
class Box:
    total = 0
    def __init__(self): self.value = 1
    def grow(self): self.value += 1
    def __getitem__(self, key): self.value += 1; return self.value
    @property
    def next(self): self.value += 1; return self.value
    @functools.cached_property
    def fixed(self): return 7
class Slots:
    __slots__ = ("value",)
box, slots = Box(), Slots()
slots.value = 1
def label(x): return str(x)
def push(target): target.append(9)
def push_global(): items.append(9)
def count_call():
    global calls
    calls += 1
def raise_level(): settings.level += 1
def count_box(): Box.total += 1
def remember(memory=[]): memory.append(1); return len(memory)
def make_ticker():
    ticks = 0
    def tick():
        nonlocal ticks
        ticks += 1
        return ticks
    return tick
tick = make_ticker()
@functools.cache
def cached(k): return k + 1
@functools.cache
def shared(): return []
class Mode(enum.IntFlag):
    A, B = 1, 2
memo, ids, visited, tally, firsts, lists = {}, {}, {}, {}, {}, {}
def square(k):
    if k not in memo: memo[k] = k * k
    return memo[k]
def product(j, k, known={}):
    if not k: return 0
    key = j, k
    found = known.get(key)
    if found is None: found = known[key] = j + product(j, k - 1)
    return found
def make_cube():
    cubes = {}
    def cube(k): return cubes.setdefault(k, k**3)
    return cube
cube = make_cube()
def id_of(k): return ids.setdefault(k, len(ids))
def is_new(k):
    if k in visited: return 0
    visited[k] = 1
    return visited[k]
def count_of(k):
    tally[k] = tally.get(k, 0) + 1
    return tally[k]
def first(k, value): return firsts.setdefault(k, value)
def list_for(k): return lists.setdefault(k, [])
def log_of(k):
    lists.setdefault(k, []).append(1)
    return lists[k]
def grow_list(k): list_for(k).append(1); return len(list_for(k))
_primes = _stack = _first = None
def primes():
    global _primes
    if _primes is None: _primes = [2, 3, 5]
    return _primes
def prime(k): return primes()[k]
def has_primes(): return _primes is not None
def stack():
    global _stack
    if _stack is None: _stack = []
    _stack.append(1)
    return len(_stack)
def first_seen(k):
    global _first
    if _first is None: _first = k
    return _first
class Lazy:
    _head = None
    def __init__(self, source=(4,)):
        self._table, self._cache, self.scale, self.source = None, {}, 2, source
    @property
    def table(self):
        if self._table is None:
            self._table = [k * self.scale for k in range(3)]
        return self._table
    def scaled(self, k):
        if k not in self._cache: self._cache[k] = k * self.scale
        return self._cache[k]
    def head(self):
        if self._head is None: self._head = self.source[0]
        return self._head
class Rivals:
    _value = None
    def one(self):
        if self._value is None: self._value = 1
        return self._value
    def two(self):
        if self._value is None: self._value = 2
        return self._value
tables, rivals = Lazy(), Rivals()
def extend(x): x.table.append(1); return len(x.table)
"""
MODULES = {m.__name__: m for m in (collections, enum, functools, itertools, random, types)}
PLAIN = {"unroll": range, "grid": np.ndindex, "I": np.int32}
LANGUAGE = {"unroll": T.unroll, "grid": T.grid, "I": T.int32}
A = [1, 2, 9, 1]


def helper(body, names):
    source = f"{OBJECTS}def f(a, n, add):\n{textwrap.indent(textwrap.dedent(body), '  ')}\n"
    return define(source, np=np, **MODULES, **names)["f"]


def kernel_of(bodies):
    """Row r of `a` is for body r, and `add()` adds one to its last element."""
    helpers = [T.inline(helper(body, LANGUAGE)) for body in bodies]

    @T.prim_func
    def kernel(a: T.Buffer((4, len(bodies), 4), "int32"), out: T.Buffer((4, len(bodies)), "int32")):
        T.device_entry()
        n = T.thread_id([4])
        for row, f in enumerate(helpers):
            mine = a[n, row]
            out[n, row] = f(mine, n, lambda mine=mine: T.cuda.atomic_add(mine.ptr_to([3]), 1))

    return kernel


def in_python(body, n):
    a = np.int32(A)

    def add():
        a[3] += 1
        return a[3] - 1

    return int(helper(body, PLAIN)(a, np.int32(n), add)), a.tolist()


SAME = [
    "j = 0\nfor j in range(len(a)):\n  if a[j] > 5: break\nreturn j",
    "j = 7\nfor j in range(n): pass\nreturn j",
    "j = 7\nfor j in reversed(range(1, n)): pass\nreturn j",
    "j = 7\nfor j in unroll(3):\n  if j == n: break\nreturn j",
    "j = 7\nfor j in (): pass\nreturn j",
    "j = 7\nfor j in range(n): pass\nelse: j += 10\nreturn j",
    "i = j = 7\nfor i, j in grid(2, 3):\n  if i * 3 + j == n + 1: break\nreturn i * 10 + j",
    "i = x = 0\nfor i, x in enumerate(a):\n  if x > n: break\nreturn i * 10 + x",
    "j = s = 5\nfor k in range(3):\n  s = s * 9 + j\n  for j in range(n + k): pass\nreturn s",
    "j = s = 0\ndef peek(): return j\nfor j in range(n): s += peek()\nreturn s",
    "j = 5\ndef own():\n  for j in range(3): pass\nown()\nreturn j + sum([j for j in range(3)])",
    "j = 1.5\nif n:\n  for j in range(2): pass\n  return 0\nreturn int(j * 2)",
    "j = 1.5\nfor j in range(2): pass\nj = 2.5\nreturn int(j * 2)",
    "s = 0\nfor x in a:\n  a[2] = n\n  s += x\nreturn s",
    "return any(add() > n for _ in range(3))",
    "return all(add() < n for _ in range(3))",
    "return any(add() > k for k in (n, -1, 5) for _ in range(2))",
    "return any([add() > n for _ in range(3)])",
    "return any(map(lambda k: add() > k, [n, n, n]))",
    "return all(k < 2 and add() for k in range(5))",
    "return n in (add() for _ in range(3))",
    "return n not in a",
    "s = 0\nfor i in range(n): s += tables.table[2] + tables.scaled(3) + prime(1)\n"
    "return s + tables.table[1] + tables.scaled(4) + primes()[2]",
    "s = 0\nif n: s = tables.table[2] + tables.scaled(3) + tables.head() + primes()[1]\n"
    "return s + tables.head()",
    "s = 0\nfor i in range(n):\n  own = Lazy(a)\n  s += own.head() + extend(own)\nreturn s",
    "s = 0\nfor x in a[n : n + 3]: s = s * 10 + x\nelse: s += 1000\nreturn s",
    "s = 0\nfor x in a[n : n + 3]:\n  if x == 1: break\n  s += x\nelse: s = -s\nreturn s",
    "s = 0\nfor x, w in zip(a[n : n + 4], items): s += x * w\nreturn s",
    "k = 7\nfor k, x in enumerate(a[n * 2 : n * 2 + 2]): pass\nreturn k",
    "return sum(x for _, x in zip(range(1), a[n : n + 4]))",
    "k = 12\nreturn len(str(k))",
    "return n < add() < 2 < add()",
    "return max(x - n for x in a) + min(a)",
    "later = (add() for _ in range(3))\nfirst = a[3]\nreturn first + next(later)",
    "assert n < 9, [add()] and 'text'\nreturn 0",
    "x = [1]\ny = x\nx += [2]\nreturn len(y)",
    "table.update(a=5)\ncount_call()\nreturn table['a'] + calls + tick()",
    "own = [1]\nif n:\n  own.append(4)\n  return len(own)\nreturn 0",
    "s = 0\nfor i in range(n):\n  own = [i]\n  own.append(2)\n  s += sum(own)\nreturn s",
    "s = 0\nfor i in range(n):\n  items.append(i)\n  s += items.pop()\nreturn s + len(items)",
    "s = 0\nfor i in range(n):\n  t = make_ticker()\n  s += t() + t() + box.fixed + cached(2)\n"
    "return s",
    "s = 0\nfor i in range(n): s += square(3) + product(2, 3) + cube(2)\n"
    "if n > 1: s += square(4)\nreturn s + square(4) + product(2, 4) + cube(2)",
    "s = 0\nfor i in range(n): s += int(Mode.A | Mode.B)\nreturn s",
    "s = 0\nfor x, y in zip(items, numbers):\n  if x > n: s += y\nreturn s + next(numbers)",
    "s = 0\nfor i in range(n): s += int(array.sum()) + table.get('a') + len(queue)\nreturn s",
]


def test_these_mean_what_they_do_in_python(device):
    a = np.broadcast_to(np.int32(A), (4, len(SAME), 4)).copy()
    a, out = run(kernel_of(SAME), device, a, np.zeros((4, len(SAME)), np.int32))
    for (row, body), n in itertools.product(enumerate(SAME), range(4)):
        assert (out[n, row], a[n, row].tolist()) == in_python(body, n), (body, n)


# Something that changes an object, and something that would show it.
CHANGES = [
    ("table.update(a=5)", "table['a']"),
    ("items.reverse()", "items[0]"),
    ("seen.add(2)", "len(seen)"),
    ("nested['rows'][1].append(3)", "len(nested['rows'][1])"),
    ("row = nested['rows'][0]; row += [2]", "sum(map(len, nested['rows']))"),
    ("array.fill(3)", "array[0]"),
    ("np.add(array, 1, out=array)", "array[0]"),
    ("array[1:].fill(0)", "array[1]"),
    ("raw.append(1)", "len(raw)"),
    ("queue.rotate()", "queue[0]"),
    ("x = counts['new']", "len(counts)"),
    ("next(numbers)", "next(numbers)"),
    ("x, y = zip(range(2), numbers)", "next(numbers)"),
    ("x = 3 in numbers", "next(numbers)"),
    ("next(counter)", "next(counter)"),
    ("next(cycle)", "next(cycle)"),
    ("next(squares)", "next(squares)"),
    ("generator.integers(9)", "generator.integers(9)"),
    ("legacy.randint(9)", "legacy.randint(9)"),
    ("np.random.rand()", "np.random.randint(9)"),
    ("chooser.random()", "chooser.randrange(9)"),
    ("random.random()", "random.randrange(9)"),
    ("box.grow()", "box.value"),
    ("x = box[0]", "box.value"),
    ("x = box.next", "box.value"),
    ("setattr(box, 'value', 2)", "box.value"),
    ("setattr(slots, 'value', 2)", "slots.value"),
    ("box.value = 2", "box.value"),
    ("box.value += 2", "box.value"),
    ("items[0] += 2", "items[0]"),
    ("push(items)", "len(items)"),
    ("push_global()", "len(items)"),
    ("functools.partial(push, items)()", "len(items)"),
    ("count_call()", "calls"),
    ("raise_level()", "settings.level"),
    ("count_box()", "Box.total"),
    ("remember()", "remember()"),
    ("tick()", "tick()"),
    ("shared().append(1)", "len(shared())"),
    ("square(2)", "len(memo)"),
    ("id_of(1)", "id_of(2)"),
    ("is_new(1)", "is_new(1)"),
    ("count_of(1)", "count_of(1)"),
    ("first(1, 5)", "first(1, 6)"),
    ("list_for(1).append(1)", "len(list_for(1))"),
]
PLACES = {
    "branch": "if n > 9:\n  {}\nreturn {}",
    "other arm": "if n > 9:\n  {}\nelse:\n  return {}\nreturn 0",
    "loop": "for i in range(n):\n  {}\nreturn {}",
    "while": "while a[0] < n:\n  {}\nreturn {}",
    "after break": "for i in unroll(1):\n  if n: break\n  {}\nreturn {}",
    "after return": "def g():\n  if n: return\n  {}\ng()\nreturn {}",
    "operand": "def g():\n  {}\n  return 1\ny = n and g()\nreturn {}",
    "any": "def g():\n  {}\n  return 1\ny = any(f() for f in (lambda: n, g))\nreturn {}",
}


def refusal(body):
    with pytest.raises(KernelError) as info:
        kernel_of([body])
    return info.value


@pytest.mark.parametrize("place", PLACES)
def test_a_change_that_depends_on_run_time_is_refused(place):
    own = "own, lazy = {'a': [1]}, (k for k in range(9))\n"
    for change, use in [
        *CHANGES,
        ("own['a'].pop()", "len(own['a'])"),
        ("next(lazy)", "next(lazy)"),
    ]:
        body = own + PLACES[place].format(change, use)
        line = OBJECTS.count("\n") + 2 + body[: body.index(change)].count("\n")
        assert f">:{line}" in str(refusal(body)), body


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("j = 1.5\nfor j in range(n): pass\nreturn j", "cannot store int32 in the variable"),
        ("j = 0\nfor j in range(T.int64(n)): pass\nreturn j", "cannot store int64"),
        ("for i in range(2):\n  for i in range(3): pass\n  a[i] = 0", "in the loop variable"),
        ("for a in (a[1:], a[2:]): pass\nreturn a[0]", "cannot store a buffer"),
        ("j = 0.5\nfor k in range(2):\n  a[k] = j\n  for j in range(n): pass", "next iteration"),
        ("j = 0\ndef g():\n  for j in range(2): pass\n  return j\nreturn g()", "not defined"),
        ("def g(): return calls\nfor calls in range(n): a[0] = g()", "not defined"),
        ("x = 1\nif n:\n  x: T.int32 = 2\nreturn x", "declares it again"),
        ("def g(): return 1\nif n:\n  def g(): return 2\nreturn g()", "defines it again"),
        ("b = a\nfor i in unroll(2):\n  if n: break\n  b = b[1:]\nreturn b[0]", "bound again"),
        ("return [lambda: k for k in range(2)][0]()", "an earlier iteration"),
        ("def g(m=[]): m.append(1); return len(m)\nfor i in range(n): a[i] = g()", "changes a"),
        ("for items[0] in (1, 2): pass", "plain names"),
        ("it = iter((1, 2))\nfor x in it:\n  if x > n: break\nreturn next(it)", "was changed"),
        ("if n: items.append(1)", "from outside the run-time branch"),
        ("for i in range(2):\n  push(items)\n  if n: break\n  items.pop()", "changes a Python"),
        ("for i in unroll(4096):\n  for j in unroll(4096): a[0] += 1", "16777216 times"),
        ("for i in unroll(64):\n  x = [[k for k in range(64)] for j in range(64)]", "262144"),
        ("x = [j for i, _ in enumerate([0] * 999) for j in range(999)]", "998001 times"),
        ("for i in unroll(5000): a[0] += 1", "more than 4096"),
        ("return sum(k for k in range(10**9))", "more than 65536"),
        ("return len(str(n))", "a string needs a constant"),
        ("return len(repr([a[0]]))", "a string needs a constant"),
        ("return len('%s' % n)", "a string needs a constant"),
        ("return len(f'{(n, 1)}')", "a string needs a constant"),
        ("for text in map(str, a): pass", "a string needs a constant"),
        ("return len(label(n))", "a string needs a constant"),
        ("if n: tables.head()\nreturn tables._head is None", "memo of `head`"),
        ("if n: tables.head()\nreturn len(vars(tables))", "memo of `head`"),
        ("if n: tables.scaled(1)\nreturn len(tables._cache)", "memo of `scaled`"),
        ("for i in range(n): a[i] = len(log_of(1))", "changes a Python dict"),
        ("if n: setattr(tables, '_head', 3)\nreturn tables.head()", "memo of `head`"),
        (
            "if n: tables.head()\nsetattr(tables, 'source', (5,))\nreturn tables.head()",
            "changed since",
        ),
        ("if n: rivals.one()\nreturn rivals.two()", "memo of"),
        ("if n: primes()\nreturn has_primes()", "memo of `primes`"),
        ("if n: primes()\nreturn _primes is None", "memo of `primes`"),
        ("if n: first_seen(1)\nreturn first_seen(2)", "global variable"),
        ("own = Lazy(a)\nfor i in range(n): a[0] = own.head() + 1", "memo of `head`"),
        ("for i in range(n): a[i] = extend(tables)", "memo of `table`"),
        ("for i in range(n): tables.table.append(1)", "changes a Python"),
        ("for i in range(n): a[i] = stack()", "memo of `stack`"),
        ("for i in range(n): a[i] = grow_list(1)", "memo of `list_for`"),
        ("for i in range(n):\n  a[i] = len(memo)\n  square(2)", "memo of `square`"),
        ("for i in range(n):\n  a[i] = has_primes()\n  primes()", "memo of `primes`"),
        ("x, y = counter", "cannot unpack more"),
        ("def g(k): return g(k - 1) + g(k - 1) if k else 1\nreturn g(22)", "into itself"),
    ],
)
def test_what_cannot_mean_the_same_is_refused(body, text):
    assert text in str(refusal(body))


def test_a_parallel_loop_is_a_loop():
    seen = []
    with pytest.raises(KernelError, match="changes a Python list from outside the run-time loop"):

        @T.prim_func
        def kernel(out: T.Buffer((4,), "int32")):
            for i in T.parallel(4):
                seen.append(i)
                out[i] = len(seen)


def literals(one, n, out, rounded):
    """`one` is a float64."""

    def rate(k):
        if k > 1:
            return 0.7
        return 0.3

    s = 0.1
    out[0] = s * one
    t = -s * 3 + 1 / 3
    out[1] = t
    out[2] = (0.1 if n else 0.2) * one + rate(n)
    total = 0.0
    for _ in range(n):
        total += s
    out[3] = total * one
    mixed = 0.1
    if n == 2:
        mixed = rounded(0.3)
    out[4] = mixed * one
    s, before = 1e300, s
    out[5] = s * one * before
    out[6] = rounded(before) * one
    root = 0.1
    out[7] = math.sqrt(root) * one


def test_a_literal_keeps_its_precision_in_a_variable(device):
    inlined = T.inline(literals)

    @T.prim_func
    def kernel(one: T.float64, out: T.Buffer((4, 10), "float64")):
        on_host = 0.1
        for n in T.parallel(4):
            inlined(one, n, out[n], T.float32)
            declared: T.float32 = 0.1
            out[n, 8], out[n, 9] = on_host * one, declared * one

    expected = np.full((4, 10), [0.1] * 9 + [float(np.float32(0.1))])
    for n in range(4):
        literals(1.0, n, expected[n], lambda x: float(np.float32(x)))
    np.testing.assert_array_equal(run(kernel, device, 1.0, np.zeros((4, 10)))[0], expected)
