import hashlib
from typing import Literal

import numpy as np
import pytest
from arrays import to_device, to_numpy

import ferrule
from ferrule import Config, loading
from ferrule import lang as T
from ferrule.ir.target import HOPPER, Target, runnable_cpu_archs
from ferrule.lang.tuning import configurations
from ferrule.plugins.calling.access import definition_of
from ferrule.plugins.exporting.export import Adapter, Use, export_library
from ferrule.plugins.exporting.platforms import choose_platform


def id_of(title):
    """Plans and models store these, so the formula can never change."""
    return 10**9 + int.from_bytes(hashlib.sha256(title.encode()).digest()[:8], "little") % 10**9


def is_half(x):
    return x.dtype == "float16"


@ferrule.tune(
    Config(MARK=1, when=lambda target: target.compute_capability == 90),
    Config(MARK=2, when=is_half),
    Config(MARK=3, when=lambda x, MARK: x.size > 0 and 12 // x.size == MARK),
    Config(MARK=4, prefer=lambda x, least=100: x.size >= least),
    Config(MARK=5),
)
@T.jit
def mark(x: T.Buffer, y: T.Buffer, MARK: T.constexpr, at: T.int32):
    """Tells which configuration ran."""
    for _ in T.parallel(1):
        y[at] = MARK


@ferrule.tune(Config(SIGN="+"), Config(SIGN="-"))
@T.jit
def sign(y: T.Buffer, SIGN: T.constexpr):
    for _ in T.parallel(1):
        y[1] = 1 if SIGN == "+" else -1


@T.prim_func
def launches_sign(y: T.Buffer((2,), "int32")):
    sign(y)


@ferrule.plugin(namespace="tuning")
class Marks:
    x = ferrule.Input("float32", "float16")
    mode: Literal["tuned", "fixed"] = "tuned"

    def outputs(self, x):
        return ferrule.TensorSpec((2,), "int32")

    def enqueue(self, x, y):
        if self.mode == "tuned":
            mark(x, y, 0)
            launches_sign(y)
        else:
            mark(x, y, MARK=9, at=0)
            sign(y, SIGN="-")


MARK = {number: id_of(f"mark(MARK={number})") for number in range(1, 6)}
PLUS, MINUS = id_of("sign(SIGN='+')"), id_of("sign(SIGN='-')")


def marks(plugin, size, tactic=0, device="cpu", dtype=np.float32):
    return to_numpy(plugin(to_device(np.zeros(size, dtype), device), tactic=tactic)).tolist()


def check_tactics(plugin):
    tactics = plugin.tactics(("float32", (1,)), device="cpu")
    assert tactics == (0, MARK[3], MARK[4], MARK[5], PLUS, MINUS)
    assert [marks(plugin, size)[0] for size in (0, 4, 5, 12, 100)] == [5, 3, 5, 5, 4]
    assert marks(plugin, 5, MARK[4]) == [4, 1]  # `prefer` does not bind its own tactic.
    assert marks(plugin, 4, MINUS) == [3, -1]
    assert marks(plugin, 5, MARK[1]) == marks(plugin, 5, 2**31 - 1) == [5, 1]


def test_tactic_0_follows_the_rule_and_each_configuration_is_a_tactic():
    check_tactics(Marks())


def test_a_configuration_never_runs_where_its_when_fails():
    assert [marks(Marks(), size, MARK[3])[0] for size in (4, 5)] == [3, 5]


def test_a_direct_call_parses_and_compiles_only_the_configuration_that_it_launches():
    parsed = []

    @ferrule.tune(
        Config(N=1, prefer=lambda x: x.size > 10),
        Config(N=2, prefer=lambda x: x.size == 7 and T.is_aligned(x, 4)),
        Config(N=3),
    )
    @T.jit
    def fill(x: T.Buffer, y: T.Buffer, N: T.constexpr):
        parsed.append(N)
        for i in T.parallel(2):
            y[i] = N

    @ferrule.plugin(namespace="tuning")
    class Lazy:
        def outputs(self, x):
            return ferrule.TensorSpec((2,), "int32")

        def enqueue(self, x, y):
            fill(x, y)

    plugin = Lazy()
    assert (len(plugin.tactics(("float32", (1,)), device="cpu")), parsed) == (4, [])
    assert ([marks(plugin, size)[0] for size in (11, 11, 12)], parsed) == ([1, 1, 1], [1])
    assert ([marks(plugin, size)[0] for size in (5, 5, 11)], parsed) == ([3, 3, 1], [1, 3])
    assert marks(plugin, 7) == [2, 2]  # Only the whole rule can test an address.


def test_an_export_holds_the_tactics(tmp_path):
    platform = choose_platform(["cpu"], [runnable_cpu_archs()[0]])
    export = export_library(
        [Use(Marks(), ("float32",))], tmp_path / "a.so", Adapter("Plain"), platform
    )
    assert export.build_info["plugins"][0]["variants"] == 6
    check_tactics(loading.open_library(export.path).creators[0]())


def test_what_cannot_apply_is_no_tactic_and_is_not_compiled():
    definition = definition_of(Marks)

    def compiled(target, dtype_position):
        keys = [key for key in definition.variant_keys(target) if key.choices == (0,)]
        variant = definition.compile(keys[dtype_position], target)
        return set(variant.configured) - {PLUS, MINUS}, variant.sources[0].kernel_count - 1

    later = {MARK[3], MARK[4], MARK[5]}
    assert compiled(Target("cuda", "sm_80"), 0) == (later, 3)
    assert compiled(Target("cuda", "sm_80"), 1) == ({MARK[2], *later}, 1)
    assert compiled(HOPPER, 0) == ({MARK[1], *later}, 1)
    assert marks(ferrule.emulated(Marks, "sm_90a")(), 5) == [1, 1]


@pytest.mark.gpu
def test_each_tactic_runs_on_the_gpu():
    assert MARK[4] in Marks().tactics(("float32", (1,)), device="cuda")
    assert marks(Marks(), 5, MARK[4], "cuda") == [4, 1]
    assert marks(Marks(), 5, MINUS, "cuda")[1] == -1


def test_a_launch_that_names_a_tuned_constant_is_not_tuned():
    plugin = Marks(mode="fixed")
    assert plugin.tactics(("float32", (1,)), device="cpu") == (0,)
    assert marks(plugin, 1, MARK[4]) == [9, -1]


def test_a_compiled_kernel_follows_the_rule_and_refuses_what_nothing_fits():
    @ferrule.tune(
        Config(N=2, when=lambda y: y.size <= 2, prefer=lambda y: y.size == 2),
        Config(N=4, when=lambda y: 2 <= y.size <= 4),
    )
    @T.jit
    def fill(y: T.Buffer, N: T.constexpr):
        for i in T.parallel(y.shape[0]):
            y[i] = N

    run = ferrule.compile(fill.specialize(y=T.Buffer(("n",), "int32")), "cpu")
    for size, expected in ((1, 2), (2, 2), (3, 4)):
        run(y := np.zeros(size, np.int32))
        assert y.tolist() == [expected] * size
    with pytest.raises(ferrule.ArgumentError, match="fill: no configuration's `when` holds"):
        run(np.zeros(5, np.int32))
    with pytest.raises(ferrule.KernelError, match="no configuration of `fill` applies"):
        ferrule.compile(fill.specialize(y=T.Buffer((5,), "int32")), "cpu")


def test_ids_never_collide_in_silence(monkeypatch):
    @ferrule.plugin(namespace="tuning")
    class Taken:
        def outputs(self, x):
            return ferrule.TensorSpec((2,), "int32")

        def enqueue(self, x, y):
            sign(y)

        @ferrule.tactic(MINUS)
        def other(self, x, y):
            sign(y)

    with pytest.raises(ferrule.KernelError, match=rf"id {MINUS} is that of sign\(SIGN='-'\)"):
        marks(Taken(), 1)

    monkeypatch.setattr(configurations, "_ID_COUNT", 1)
    with pytest.raises(ferrule.ArgumentError, match="happen to have the same tactic id"):
        ferrule.tune(Config(SIGN="a"), Config(SIGN="b"))(T.jit(sign.__wrapped__))
    first, second = (ferrule.tune(Config(SIGN=x))(T.jit(sign.__wrapped__)) for x in "ab")

    @ferrule.plugin(namespace="tuning")
    class Both:
        def outputs(self, x):
            return ferrule.TensorSpec((2,), "int32")

        def enqueue(self, x, y):
            first(y)
            second(y)

    with pytest.raises(ferrule.KernelError, match="happen to have the same tactic id"):
        marks(Both(), 1)


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        (list, "at least one"),
        (lambda: [{"SIGN": 1}], "expected @ferrule.tune"),
        (lambda: [Config(SIGNS=1)], "no parameter `SIGNS`.*SIGN"),
        (lambda: [Config(SIGN=1), Config()], "needs a value for `SIGN`"),
        (lambda: [Config(SIGN=1), Config(SIGN=np.int8(1))], "twice"),
        (lambda: [Config(SIGN=print)], "a Config holds numbers"),
        (lambda: [Config(SIGN=1, when=True)], "`when` is a function"),
        (lambda: [Config(SIGN=1, prefer=lambda z: z)], "names `z`"),
    ],
)
def test_mistakes_in_a_list_are_named(configs, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        ferrule.tune(*configs())(T.jit(sign.__wrapped__))
