from ferrule.ir.types import MAX_RANK
from ferrule.ops import limits


def test_the_kernels_are_unrolled_for_every_axis_that_a_tensor_can_have():
    assert limits.MAX_RANK == MAX_RANK
