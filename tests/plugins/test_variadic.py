import ctypes

import numpy as np
import pytest
from arrays import assert_identical, to_device
from backends import every_backend

import ferrule
from ferrule import lang as T
from ferrule.ir.target import Target
from ferrule.plugins.calling.access import definition_of, inputs_for
from ferrule.plugins.calling.emulation import emulated
from ferrule.runtime import abi


@ferrule.plugin(namespace="variadic")
class Join:
    """Joins the parts along their first axis, through the workspace, with a launch for each."""

    parts = ferrule.Input("float32", "int32")

    def outputs(self, *parts):
        ferrule.require(all(p.shape[1:] == parts[0].shape[1:] for p in parts), "the parts differ")
        rows = sum(p.shape[0] for p in parts)
        return ferrule.TensorSpec((rows,) + parts[0].shape[1:], parts[0].dtype)  # noqa: RUF005

    def enqueue(self, *parts, y):
        joined = ferrule.workspace((sum(p.size for p in parts),), y.dtype)
        self.gather(joined, *parts)
        for i in T.parallel(y.size):
            y.view(-1)[i] = joined[i]

    def gather(self, joined, *parts):
        end = T.int64(joined.size)
        for part in reversed(parts):
            if part.size == 0:
                continue
            end -= part.size
            for i in T.parallel(part.size):
                joined[end + i] = part.view(-1)[i]


@ferrule.plugin(namespace="variadic")
class Pick:
    """In one launch, each thread reads the last element of the level that it names."""

    which = ferrule.Input("int32", ndim=1)
    levels = ferrule.Input("float32", ndim=2)
    scale: ferrule.Array[np.float32]

    def outputs(self, which, offset=None, *levels):
        return ferrule.TensorSpec((which.size, 3))

    def enqueue(self, which, offset, *levels, y):
        for i in T.parallel(which.size):
            level = levels[which[i]]
            y[i, 0] = level[level.shape[0] - 1, level.shape[1] - 1] * self.scale[0]
            weighted = T.float32(0 if offset is None else offset.view(-1)[0])
            for number, (a, b) in enumerate(zip(levels[:-1], levels[1:], strict=True), 1):  # noqa: RUF007
                weighted += number * (b[0, 0] - a.view(-1)[0])
            y[i, 1] = weighted
            widest = max(x.shape[1] for x in levels)
            y[i, 2] = widest if any(x.size == 1 for x in levels) else levels[0].size * len(levels)


def arrays(shapes, dtype="float32"):
    rng = np.random.default_rng(len(shapes))
    return [rng.integers(0, 99, shape).astype(dtype) for shape in shapes]


@every_backend
def test_host_code_launches_a_kernel_for_each_part(backend):
    for rows, rest in [([2], ()), ([1, 0, 300], (3,)), (range(32), (2, 2)), ([0, 0], (1,))]:
        parts = arrays([(n, *rest) for n in rows])
        assert_identical(backend.run_checked(Join, *parts), np.concatenate(parts))


@every_backend
def test_one_kernel_indexes_the_parts_by_a_threads_value(backend):
    for shapes in ([(2, 3)], [(4, 5), (1, 1), (2, 7)], [(n + 2, 31 - n) for n in range(30)]):
        levels = arrays(shapes)
        which = np.arange(-len(levels), len(levels), dtype=np.int32)
        weighted = np.diff([x[0, 0] for x in levels]) @ np.arange(1, len(levels))
        last = 7 if len(levels) == 3 else levels[0].size * len(levels)
        found = backend.run_checked(Pick, which, None, *levels, scale=[2])
        assert found.tolist() == [[2 * levels[i][-1, -1], weighted, last] for i in which]


def test_constant_inputs_follow_the_parts():
    plugin, levels = Pick(constant_inputs="scale"), arrays([(2, 2), (3, 1)])
    found = plugin(np.int32([1]), None, *levels, np.float32([3]))
    assert found[0, 0] == 3 * levels[1][-1, -1]
    with pytest.raises(
        ferrule.ArgumentError, match=r"from 1 to 29 tensors for `\*levels`, but got 0"
    ):
        plugin(np.int32([1]), None, np.float32([3]))


@pytest.mark.parametrize("index", [2, -3])
def test_a_thread_that_names_no_part_fails(device, index):
    inputs = [to_device(x, device) for x in (np.int32([index]), *arrays([(1, 1)] * 2))]
    with pytest.raises(ferrule.ExecutionError, match="`levels` has no tensor at this index"):  # noqa: PT012
        Pick(scale=[1])(inputs[0], None, *inputs[1:])
        ferrule.synchronize(device)


def test_the_checker_knows_the_bounds_of_each_part():
    with pytest.raises(ferrule.ExecutionError, match="levels"):
        emulated(Pick, check=True)(scale=[1])(np.int32([1]), None, *arrays([(2, 2), (3, 0)]))


def test_one_variant_serves_every_count():
    assert len(list(definition_of(Join).variant_keys(Target("cuda", "sm_90a")))) == 2
    assert [x.name for x in inputs_for(Pick, 4)] == ["which", "offset", "levels[0]", "levels[1]"]
    assert [x.variadic for x in Pick.inputs] == [False, False, True]


def test_the_workspace_is_an_exact_sum_over_the_parts():
    parts = [("float32", (rows, 64)) for rows in (1, 20, 300)]
    smallest = [("float32", (0, 64))] * 3
    assert Join().workspace_size(*parts, device="cpu") == 321 * 256
    assert Join().workspace_size(*parts, smallest=smallest, device="cpu") == 321 * 256
    assert Join().infer(*parts) == (("float32", (321, 64)),)


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([], r"from 1 to 32 tensors for `\*parts`, but got 0"),
        (arrays([(1,)] * 33), "at most 32 inputs, but got 33"),
        ([*arrays([(1,)]), None], r"the input `parts\[1\]` is missing"),
        ([*arrays([(1,)]), np.int32([1])], r"`parts\[1\]` must be float32 like `parts\[0\]`"),
        (arrays([(1,), (1,), (1, 1)]), r"`parts\[2\]` must have 1 axes like `parts\[0\]`"),
        (arrays([(1, 2), (1, 2), (1, 3)]), "the parts differ"),
        (arrays([()]), r"`parts\[0\]` needs an axis 0"),
    ],
)
def test_bad_parts_are_refused(parts, problem):
    with pytest.raises(ferrule.ArgumentError, match=problem):
        Join()(*parts)


def test_a_host_must_say_that_it_knows_variadic_inputs():
    entries, made = Join._library.entries, ctypes.c_void_p()
    found = abi.find_extension(entries.extensions, abi.ExtensionKind.CREATE)
    known = 1 << abi.ExtensionKind.IN_PLACE
    status = abi.Create.from_address(found).create(
        Join._address, known, None, 0, ctypes.byref(made)
    )
    assert (status, made.value) == (abi.Status.UNSUPPORTED, None)
    assert b"variadic input, which this host does not know" in entries.error_text()


def unpacks(self, *parts, y):
    _first, *_rest = parts


def lists(self, *parts, y):
    _sizes = [p.size for p in parts]


def spreads(self, *parts, y):
    self.helper(y, *parts)


def filters(self, *parts, y):
    _total = sum(p.size for p in parts if p.size > 1)


def strides(self, *parts, y):
    _even = parts[::2]


def overreaches(self, *parts, y):
    _last = parts[32]


def writes(self, *parts, y):
    for i in T.parallel(len(parts)):
        parts[i].view(-1)[0] = 1


def takes_a_list(self, parts, y):
    pass


@pytest.mark.parametrize(
    ("enqueue", "problem"),
    [
        (unpacks, "only known at run time"),
        (lists, "only known at run time"),
        (spreads, r"must be all of a `\*` parameter"),
        (filters, "no `if`"),
        (strides, "at either end"),
        (overreaches, "at most 32 tensors"),
        (writes, "read-only"),
        (takes_a_list, r"def takes_a_list\(self, \*parts, y\)"),
    ],
)
def test_what_cannot_be_done_is_a_located_error(enqueue, problem):
    class Mistaken:
        def outputs(self, *parts):
            return parts[0]

        def helper(self, *tensors):
            pass

    Mistaken.enqueue = enqueue
    with pytest.raises(ferrule.KernelError, match=problem) as raised:
        ferrule.plugin(namespace="variadic")(Mistaken)()(np.zeros(1, "f"))
    assert 0 <= raised.value.span.line - enqueue.__code__.co_firstlineno <= 2
