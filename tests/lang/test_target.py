import numpy as np
import pytest

import ferrule
from ferrule import lang as T


@T.prim_func
def capability(out: T.Buffer((1,), "int32")):
    T.device_entry()
    T.thread_id([1])
    out[0] = ferrule.target().compute_capability


@T.prim_func
def launching(out: T.Buffer((1,), "int32")):
    capability(out)


def result_of(kernel, *arguments, **options):
    out = np.full(1, -1, np.int32)
    ferrule.compile(kernel, *arguments, **options)(out)
    return out[0]


@pytest.mark.parametrize("kernel", [capability, launching])
def test_a_kernel_is_parsed_for_each_target(kernel):
    assert result_of(kernel, "cpu") == 0
    assert result_of(kernel, check=True) == 90
    assert result_of(kernel, check=True, arch="sm_80") == 80
    assert result_of(kernel, "cpu", check=True) == 0
    assert "= 86;" in ferrule.compile(kernel, arch="sm_86").inspect_source()


def test_a_template_in_a_plugin_is_not_kept_from_another_target():
    @T.jit
    def template(out: T.Buffer):
        T.device_entry()
        T.thread_id([1])
        out[0] = ferrule.target().compute_capability

    @ferrule.plugin(namespace="test_target")
    class Capability:
        x = ferrule.Input("int32", ndim=1)

        def outputs(self, x):
            return x

        def enqueue(self, x, y):
            template(y)

    x = np.zeros(1, np.int32)
    assert ferrule.emulated(Capability, "sm_80")()(x) == 80
    assert Capability()(x) == 0


def test_late_parsing_sees_the_names_as_they_were():
    kernels = []
    for step in (1, 2):

        @T.prim_func
        def kernel(out: T.Buffer((1,), "int32")):
            T.device_entry()
            T.thread_id([1])
            out[0] = ferrule.target().compute_capability + step  # noqa: B023

        kernels.append(kernel)
    assert [result_of(kernel, "cpu") for kernel in kernels] == [1, 2]


def test_there_is_no_target_outside_a_kernel():
    with pytest.raises(ferrule.FerruleError, match="only be used in a kernel"):
        ferrule.target()
