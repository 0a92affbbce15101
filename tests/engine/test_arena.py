import itertools

from hypothesis import given
from hypothesis import strategies as st

from ferrule.engine.building.arena import Lifetime, plan_arena

lifetimes = st.builds(
    lambda size, first, length: Lifetime(size, first, first + length),
    st.integers(0, 3000),
    st.integers(0, 10),
    st.integers(0, 4),
)


@given(st.lists(lifetimes, max_size=30))
def test_buffers_alive_together_never_overlap(buffers):
    offsets, size = plan_arena(buffers)
    placed = [(offset, one) for offset, one in zip(offsets, buffers, strict=True) if one.size]
    assert all(offset % 256 == 0 and offset + one.size <= size for offset, one in placed)
    for (a_offset, a), (b_offset, b) in itertools.combinations(placed, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a_offset + a.size <= b_offset or b_offset + b.size <= a_offset


def test_a_chain_needs_two_buffers():
    assert plan_arena([Lifetime(1024, step, step + 1) for step in range(100)])[1] == 2048


def test_neighbouring_holes_are_joined():
    assert plan_arena([Lifetime(256, 0, 0)] * 4 + [Lifetime(1024, 1, 1)])[1] == 1024
