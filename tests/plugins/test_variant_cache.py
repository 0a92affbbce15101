import sys
import textwrap
import types

import numpy as np
import pytest
from kernel_support import define

import ferrule
from ferrule.ir.target import HOPPER
from ferrule.ops import NonZeroPlugin
from ferrule.plugins.calling.access import class_of
from ferrule.plugins.compiling import definition, variant_cache
from ferrule.plugins.compiling.definition import Definition

PLUGIN = """
@T.jit
def fill(y: T.Buffer, value: T.int32):
    for i in T.parallel(y.size):
        y[i] = value + {in_kernel}

class Fill:
    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        fill(y, {in_enqueue})

    def reference(self, x):
        return open(np.random.random())
"""


@pytest.fixture
def parses(tmp_path, monkeypatch):
    """The classes that were parsed, with an empty cache."""
    parsed, compile_variant = [], definition.compile_variant

    def counted(interface, *rest):
        parsed.append(interface.cls)
        return compile_variant(interface, *rest)

    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(definition, "compile_variant", counted)
    monkeypatch.setattr(variant_cache, "_doubted", set())
    return parsed


def compiled(cls):
    """As a new process would, but for what kernels remember."""
    fresh = Definition(cls, "Fill", "1", "")
    return fresh.compile(next(fresh.variant_keys(HOPPER)), HOPPER)


def cell(before="", in_kernel="0", in_enqueue="0", **names):
    text = textwrap.dedent(before) + PLUGIN.format(in_kernel=in_kernel, in_enqueue=in_enqueue)
    return define(text, np=np, ferrule=ferrule, **names)


def holds(variant, number):
    return str(number) in variant.sources[0].host + variant.sources[0].cuda


def test_a_built_in_is_remembered_for_these_sources_only(parses, monkeypatch):
    first = compiled(class_of(NonZeroPlugin))
    assert compiled(class_of(NonZeroPlugin)) == first
    assert len(parses) == 1
    monkeypatch.setattr(variant_cache, "_package_digest", lambda: "edited")
    compiled(class_of(NonZeroPlugin))
    assert len(parses) == 2


# In each, N reaches the code in another way. It stands for a value that was read at import.
ROUTES = {
    "global": ("", "N"),
    "container": ("TABLE = {'a': [0, (N,)]}", "TABLE['a'][1][0]"),
    "array": ("TABLE = np.array([N])", "int(np.max(TABLE))"),
    "helper": ("import math\ndef size(): return math.floor(N)", "size()"),
    "default": ("def size(n=N): return n", "size()"),
    "closure": ("size = (lambda n: lambda: n)(N)", "size()"),
    "partial": ("from functools import partial\nsize = partial(max, N)", "size(0)"),
    "attribute": ("def size(): return size.n\nsize.n = N", "size()"),
    "inline": ("@T.inline\ndef size(unused: int | None = None): return N", "size()"),
    "class": ("class Sizes:\n    n = N\nclass More(Sizes): pass", "More.n"),
    "module": ("helpers.size = N", "helpers.size"),
    "enum": ("import enum\nclass Size(enum.IntEnum):\n    A = N", "int(Size.A)"),
    "tuple": ("import typing\nclass S(typing.NamedTuple):\n    n: int = N", "S().n"),
    "dataclass": (
        "import dataclasses\n@dataclasses.dataclass(frozen=True, slots=True)\n"
        "class S:\n    n: int\n    @property\n    def size(self): return self.n\ns = S(N)",
        "s.size",
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_plugin_is_parsed_again_only_when_a_value_changes(parses, route):
    before, expression = ROUTES[route]
    for place in ("in_kernel", "in_enqueue"):
        parses.clear()
        for number in (70001, 70002, 70001):
            helpers = types.ModuleType("helpers")
            names = cell(before, N=number, helpers=helpers, **{place: expression})
            assert holds(compiled(names["Fill"]), number)
        assert len(parses) == 2


@pytest.mark.parametrize(
    ("before", "expression"),
    [
        ("import os", "int(os.environ['SIZE'])"),
        ("from os import getenv", "int(getenv('SIZE'))"),
        ("def size():\n    import os\n    return int(os.getenv('SIZE'))", "size()"),
        ("def size():\n    with open(PATH) as file: return int(file.read())", "size()"),
        ("from pathlib import Path", "int(Path(PATH).read_text())"),
        ("", "int(np.loadtxt(PATH))"),
        ("import os\ndef size(module): return int(module.getenv('SIZE'))", "size(os)"),
        ("import functools\nsize = functools.cache(lambda n=N: n)", "size()"),
        ("import itertools\nsizes = itertools.count(N)", "next(sizes)"),
        ("import operator\nsize = operator.itemgetter(N)", "size(range(10**6))"),
        ("", "eval('N', vars(sys.modules['sizes']))"),
    ],
)
def test_what_could_read_the_world_is_always_parsed(
    parses, tmp_path, monkeypatch, before, expression
):
    path = tmp_path / "size"
    monkeypatch.setitem(sys.modules, "sizes", sizes := types.ModuleType("sizes"))
    for number in (70001, 70002):
        monkeypatch.setenv("SIZE", str(number))
        path.write_text(str(number))
        sizes.N = number
        names = cell(before, in_enqueue=expression, N=number, PATH=str(path), sys=sys)
        assert holds(compiled(names["Fill"]), number)


def test_a_kernel_that_was_parsed_before_a_cell_ran_again_does_not_poison_the_cache(parses):
    names = cell(in_kernel="N", N=70001)
    compiled(names["Fill"])
    names["N"] = 70002
    compiled(names["Fill"])  # `fill` remembers its first parse.
    assert holds(compiled(cell(in_kernel="N", N=70002)["Fill"]), 70002)


def test_what_prints_while_parsing_prints_every_time(parses, capsys):
    for _ in range(2):
        compiled(cell("def note(): print('parsing'); return 0", in_enqueue="note()")["Fill"])
    assert capsys.readouterr().out == "parsing\n" * 2


def test_parsing_that_changes_the_program_is_not_kept(parses):
    for _ in range(2):
        names = cell("log = []\ndef note(): log.append(1); return 0", in_enqueue="note()")
        compiled(names["Fill"])
        assert names["log"] == [1]


KERNELS = {
    "parsed at import": ("@T.prim_func", "4", "N", 2),
    "parsed for its target": ("@T.prim_func", "4", "N * (ferrule.target().device == 'cuda')", 2),
    "tuned": ("@ferrule.tune(ferrule.Config(when=lambda y: y.size > N))\n@T.jit", "4", "1", 4),
    "in an annotation": ("@T.jit", "N", "1", 2),
    "in a formula, which only the parser sees": ("@T.jit", "'N + 0'", "1", 3),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_every_kind_of_kernel_is_followed(parses, kind):
    decorator, extent, value, count = KERNELS[kind]
    text = f"""from __future__ import annotations
{decorator}
def fill(y: T.Buffer(({extent},))):
    T.device_entry()
    T.thread_id([1])
    T.ptx.fence.proxy.async_()
    y[0] = T.abs({value})

class Fill:
    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        fill(y)
"""
    variants = [compiled(define(text, ferrule=ferrule, N=n)["Fill"]) for n in (70001, 70002, 70001)]
    assert holds(variants[1], 70002)
    assert variants[2] == variants[0]
    assert len(parses) == count


def test_edits_of_a_file_and_of_a_cu_file_are_seen(parses, tmp_path):
    plugin, cuda = tmp_path / "edited.py", tmp_path / "fill.cu"

    def run_file():
        exec(compile(plugin.read_text(), str(plugin), "exec"), names := {})
        return compiled(names["Fill"])

    for number in (70001, 700002):
        imports = "from ferrule import lang as T\n"
        plugin.write_text(imports + PLUGIN.format(in_kernel=number, in_enqueue=0))
        assert holds(run_file(), number)
    launch = f"T.cuda.kernel({str(cuda)!r}, 'k')(y, grid=1, block=1)"
    plugin.write_text(plugin.read_text().replace("fill(y, 0)", launch))
    for number in (70003, 70004):
        cuda.write_text(f"__global__ void k(float* y) {{ *y = {number}; }}")
        variant = run_file()
        assert holds(variant, number)
        assert variant.sources[0].raw.calls
