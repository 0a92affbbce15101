from typing import Literal

import numpy as np
import pytest

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T
from ferrule.ir.target import cpu_target

X = np.float32([1, 2, 3])


class Copying:
    table: ferrule.Array[np.float32] = (1, 2, 3)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        source, target = x.view(-1), y.view(-1)
        for i in T.parallel(x.size):
            target[i] = source[i]


def declare(**members):
    return ferrule.plugin(namespace="declarations")(type("Declared", (Copying,), members))


def test_the_description_follows_the_class():
    @ferrule.plugin(name="Legacy_TRT", version="3")
    class Described:
        """The first line.

        More.
        """

        a = ferrule.Input("float16", np.int8, ndim=2)
        b = ferrule.Input(like="a")
        depth: np.int32
        mode: Literal[2, 4] = ferrule.field(default=4, name="Mode")

        def outputs(self, a, b=None):
            return a, ferrule.size_tensor(upper=3)

        def enqueue(self, a, b, y, count):
            pass

    assert (Described.name, Described.version, Described.namespace, Described.summary) == (
        "Legacy_TRT",
        "3",
        "",
        "The first line.",
    )
    assert [(f.name, f.dtype, f.default, f.choices) for f in Described.fields] == [
        ("depth", "int32", None, ()),
        ("Mode", "int64", 4, (2, 4)),
    ]
    assert [(i.dtypes, i.like, i.ndim, i.optional) for i in Described.inputs] == [
        (("int8", "float16"), None, 2, False),
        (("int8", "float16"), 0, None, True),
    ]
    assert [(o.name, o.is_size_tensor) for o in Described.outputs] == [
        ("y", False),
        ("count", True),
    ]
    with pytest.raises(ferrule.ArgumentError, match="`b` must be int8 like `a`, but is float16"):
        Described(depth=1).infer(("int8", (1, 1)), ("float16", ()))


def test_a_tactic_applies_only_when_its_condition_holds():
    creator = declare(other=ferrule.tactic(5, when=lambda self, x: x.ndim == 2)(Copying.enqueue))
    assert [creator().tactics(x, device="cpu") for x in (X, X[None])] == [(0,), (0, 5)]


def test_steps_can_build_on_each_other_and_return_several_buffers(device):
    from arrays import to_device

    def doubled(self):
        first, second = ferrule.workspace((self.table.size,)), ferrule.workspace((2, 5))
        for i in T.parallel(self.table.size):
            first[i], second[1, i] = 2 * self.table[i], 100
        return first, second

    def summed(self):
        (first, second), total = self.doubled, ferrule.workspace((self.table.size,))
        for i in T.parallel(self.table.size):
            total[i] = first[i] + second[1, i]
        return total

    def enqueue(self, x, y):
        summed, target = self.summed, y.view(-1)
        scratch = ferrule.workspace((summed.size * 100,))
        for i in T.parallel(x.size):
            scratch[i] = summed[i]
            target[i] = scratch[i]

    plugin = declare(
        doubled=ferrule.prepare(doubled), summed=ferrule.prepare(summed), enqueue=enqueue
    )()
    assert plugin.workspace_size(X, device=device) == 1280
    assert plugin(to_device(X, device)).tolist() == [102, 104, 106]


def test_host_code_reads_an_element_that_a_step_returns(device):
    from arrays import to_device

    def counted(self):
        found = ferrule.workspace((3,), "int32")
        for _ in T.parallel(1):
            found[1] = -T.int32(self.table[2])
        return found[1], found

    def enqueue(self, x, y):
        (number, found), target = self.counted, y.view(-1)
        scratch = ferrule.workspace((T.min(abs(number), 1000),))
        for i in T.parallel(x.size):
            target[i] = found[1]
        for turn in range(-number):  # This loop runs on the host.
            for i in T.parallel(x.size):
                target[i] += scratch.size * turn

    creator = declare(counted=ferrule.prepare(counted), enqueue=enqueue)
    for last in (3, 5, 0):
        plugin = creator(table=[1, 2, last])
        assert plugin.workspace_size(X, device=device) == 4096
        assert set(plugin(to_device(X, device)).tolist()) == {last * sum(range(last)) - last}


@pytest.mark.parametrize("index", [3, -1, 10**9])
def test_a_step_cannot_return_an_element_that_is_not_there(index):
    def chosen(self):
        return ferrule.workspace((3,), "int32")[self.index]

    def enqueue(self, x, y):
        ferrule.workspace((T.min(abs(self.chosen), 1),))

    members = {"__annotations__": {"index": int}, "chosen": ferrule.prepare(chosen)}
    with pytest.raises(ferrule.FerruleError, match=f"the index {index} on an axis of 3"):
        declare(enqueue=enqueue, **members)(index=index)(X)


def test_variants_share_code_until_it_consults_what_differs():
    def enqueue(self, x, y):
        source, target, is_half = x.raw, y.raw, x.has_dtype("float16")
        for i in T.parallel(source.size):
            target[i] = source[i] if is_half or self.mode == "copy" else 0

    members = {"__annotations__": {"mode": Literal["copy", "zero"]}, "mode": "copy"}
    creator = declare(x=ferrule.Input("float16", "float32"), enqueue=enqueue, **members)
    results = [creator(mode=mode)(x)[0] for mode in ("copy", "zero") for x in (X, np.float16(X))]
    assert results == [1, 1, 0, 1]
    definition, target = creator._definition, cpu_target()
    assert (
        len({id(definition.compile(key, target)) for key in definition.variant_keys(target)}) == 2
    )


def test_one_variant_can_serve_with_and_without_an_input():
    def outputs(self, x, mask=None):
        return x

    def enqueue(self, x, mask, y):
        facts, target = (mask.raw.size, mask.ndim, mask.has_dtype("int8")), y.view(-1)
        for _ in T.parallel(1):
            for i, fact in enumerate(facts):
                target[i] = fact

    mask = ferrule.Input("int8", "int32", none_if_absent=False)
    creator = declare(mask=mask, outputs=outputs, enqueue=enqueue)
    results = [creator()(X, given).tolist() for given in (None, np.int8([[1, 2]]), np.int32([1]))]
    assert results == [[0, 0, 0], [2, 2, 1], [4, 1, 0]]
    definition, target = creator._definition, cpu_target()
    assert len({id(definition.compile(x, target)) for x in definition.variant_keys(target)}) == 1

    def reads_it(self, x, mask, y):
        mask.view(-1)

    with pytest.raises(ferrule.KernelError, match="`mask` may be absent"):
        declare(mask=mask, outputs=outputs, enqueue=reads_it)()(X)


def sized_in_a_loop(self, x, y):
    for turn in range(x.size):
        scratch = ferrule.workspace((64 * (turn + 1),))
        for i in T.parallel(1):
            scratch[i] = 0.0


def sized_by_an_early_return(self, x, y):
    def size():
        if x.size > 2:
            return 64
        return 6400

    scratch = ferrule.workspace((size(),))
    if x.size == 3:
        return
    more = ferrule.workspace((640,))
    for i in T.parallel(1):
        scratch[i], more[i] = 0.0, 0.0


@pytest.mark.parametrize(
    ("enqueue", "sizes"),
    [(sized_in_a_loop, [768, 1024, 1280]), (sized_by_an_early_return, [28160, 256, 2816])],
)
def test_workspace_follows_control_flow(enqueue, sizes):
    plugin = declare(enqueue=enqueue)()
    for length, size in zip((2, 3, 4), sizes, strict=True):
        assert plugin.workspace_size(("float32", (length,)), device="cpu") == size
        assert plugin(np.ones(length, "f")).shape == (length,)


def test_a_workspace_without_a_bound_is_refused():
    def enqueue(self, x, y):
        size = T.int64(1)
        while size < x.size:
            size *= 2
        ferrule.workspace((size,))

    with pytest.raises(ferrule.ArgumentError, match="workspace has no bound"):
        declare(enqueue=enqueue)()(X)


def writes_its_input(self, x, y):
    flat = x.view(-1)
    for i in T.parallel(1):
        flat[i] = 0.0


def writes_a_field(self, x, y):
    table = self.table
    for i in T.parallel(1):
        table[i] = 0.0


def misspells_a_field(self, x, y):
    ferrule.workspace((self.tabel.size,))


def uses_the_step(self, x, y):
    ferrule.workspace((self.step.size,))


def returns_a_field(self):
    return self.table.view(-1)


def returns_a_fields_element(self):
    return self.table[0]


def needs_itself(self):
    return self.step


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"enqueue": writes_its_input}, "read-only"),
        ({"enqueue": writes_a_field}, "read-only"),
        ({"enqueue": misspells_a_field}, "did you mean `table`"),
        (
            {"enqueue": uses_the_step, "step": ferrule.prepare(returns_a_field)},
            "from ferrule.workspace",
        ),
        (
            {"enqueue": uses_the_step, "step": ferrule.prepare(returns_a_fields_element)},
            "from ferrule.workspace",
        ),
        ({"enqueue": uses_the_step, "step": ferrule.prepare(needs_itself)}, "needs its own result"),
        ({"enqueue": lambda self, y: None}, "takes the inputs and then"),
        (
            {"a": ferrule.tactic(1)(writes_a_field), "b": ferrule.tactic(1)(writes_its_input)},
            "id 1 is taken",
        ),
    ],
)
def test_mistakes_in_methods_name_their_line(members, message):
    with pytest.raises(ferrule.KernelError, match=message) as caught:
        declare(**members)()(X)
    assert caught.value.span.file == __file__


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"enqueue": None}, "needs a method `enqueue`"),
        ({"z": ferrule.Input()}, "`z` is not a parameter of `outputs`"),
        ({"x": ferrule.Input(like="x")}, "an earlier, required input"),
        ({"__annotations__": {"options": dict}}, "`options` cannot be a"),
        ({"__annotations__": {"size": int}, "size": 1.5}, "1.5 is not a value of the field `size`"),
        ({"__annotations__": {"constant_inputs": str}}, "reserved"),
    ],
)
def test_mistakes_in_the_class(members, message):
    with pytest.raises(ferrule.PluginError, match=message):
        declare(**members)


def test_a_size_beyond_its_bound_is_reported():
    def enqueue(self, x, y, count):
        for _ in T.parallel(1):
            count[()] = 4

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.size)
        return TensorSpec((count,)), count

    with pytest.raises(ferrule.ExecutionError, match="`count` is outside its bounds"):
        declare(outputs=outputs, enqueue=enqueue)()(X)


def test_a_dependent_output_can_be_read_up_to_its_bound(device):
    from arrays import to_device

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.size)
        return TensorSpec((count,)), count, x

    def enqueue(self, x, values, count, y):
        for _ in T.parallel(1):
            count[()] = 0
        for i in T.parallel(values.size):
            y.view(-1)[i] = values[i]

    values, _, y = declare(outputs=outputs, enqueue=enqueue)()(to_device(X, device))
    assert (tuple(values.shape), tuple(y.shape)) == ((0,), (3,))


def test_workspace_follows_bytes_and_masks():
    def enqueue(self, x, y):
        scratch = ferrule.workspace((x.raw.size + y.raw.size + ((x.size + 511) & ~511),), "uint8")
        for i in T.parallel(x.size & 1):
            scratch[i] = 0

    plugin = declare(x=ferrule.Input("float32", "float16"), enqueue=enqueue)()
    sizes = [plugin.workspace_size((t, (256,)), device="cpu") for t in ("float32", "float16")]
    assert sizes == [2560, 1536]


def test_a_workspace_that_a_loop_sizes_is_refused_unless_capped():
    def enqueue(self, x, y):
        room = 1
        while room < x.size:
            room *= 2
        scratch = ferrule.workspace((room if x.ndim == 1 else min(room, 2 * x.size),))
        for i in T.parallel(x.size):
            scratch[i] = 0

    plugin = declare(enqueue=enqueue)()
    assert plugin.workspace_size(("float32", (10, 100)), device="cpu") == 8192
    with pytest.raises(ferrule.ArgumentError, match=r"no bound.*min\(\)"):
        plugin.workspace_size(X, device="cpu")


def test_a_view_that_is_misaligned_for_a_wide_access_never_reaches_a_gpu():
    def enqueue(self, x, y):
        for i in T.parallel(x.size // 4):
            y.view(-1).vstore([4 * i], x.view(-1).vload([4 * i], "float32x4"))

    plugin, x = ferrule.emulated(declare(enqueue=enqueue))(), np.arange(8, dtype=np.float32)
    assert plugin(x[4:]).tolist() == [4, 5, 6, 7]
    with pytest.raises(ferrule.ArgumentError, match="`x` must start at a multiple of 16 bytes"):
        plugin(x[1:5])


def test_a_view_that_would_drop_elements_is_refused():
    def enqueue(self, x, y):
        rows = x.view(-1, x.shape[-1] - 1)
        for i in T.parallel(rows.size):
            y.view(-1)[i] = rows.view(-1)[i]

    plugin = declare(enqueue=enqueue)()
    assert plugin(np.ones((2, 3), np.float32)).tolist() == [[1, 1, 1]] * 2
    assert plugin(np.ones((0, 1), np.float32)).shape == (0, 1)
    with pytest.raises(ferrule.ArgumentError, match="3 elements, but a view needs a multiple of 2"):
        plugin(X)
