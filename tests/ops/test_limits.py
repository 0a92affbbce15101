from ferrule.ir.types import MAX_RANK
from ferrule.ops import limits
from ferrule.runtime.abi import MAX_TENSORS


def test_the_kernels_are_unrolled_for_every_axis_that_a_tensor_can_have():
    assert limits.MAX_RANK == MAX_RANK


def test_a_kernel_has_room_for_a_number_for_each_input():
    assert limits.MAX_INPUTS == MAX_TENSORS
