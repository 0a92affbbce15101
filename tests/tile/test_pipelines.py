"""Loads that run ahead of their loop, however the loop is entered and left."""

import pytest
from tile.forms import AMPERE, HOPPER, Form, forms, small

from ferrule import ExecutionError, tile
from ferrule import lang as T
from ferrule.ir import printer
from ferrule.ir.target import Target


@T.jit
def gemm(x: T.Buffer, w: T.Buffer, y: T.Buffer, STAGES: T.constexpr):
    for m, n in tile.blocks(y.shape, (64, 32), stages=STAGES):
        sums = tile.zeros((64, 32))
        for k in range(0, x.shape[1], 32):
            sums += tile.load(x, (m, k), (64, 32)) @ tile.load(w, (n, k), (32, 32)).T
        tile.store(y, (m, n), sums)


@forms(AMPERE, HOPPER)
@pytest.mark.parametrize("stages", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_a_gemm_of_any_size(form, stages):
    # In pairs of CTAs and alone, with rows that TMA cannot move, and with nothing to add or do.
    sizes = [(100, 72, 136), (150, 32, 40), (70, 33, 35), (8, 8, 0), (0, 8, 8)]
    sizes += [(1280, 1000, 136), (1300, 1000, 72)] * (form.device == "cuda")
    calls = [[small(x, "float16") for x in ((m, k), (n, k), (m, n))] for m, n, k in sizes]
    form.compare(gemm, *calls, offsets=(0, 1), STAGES=stages)


@T.jit
def stepping(x: T.Buffer, y: T.Buffer):
    step = 16 if len(x) == 64 else -32
    first, end = (0, x.shape[1]) if step > 0 else (64, -1)
    for m in tile.blocks(len(y), 64):
        sums = tile.zeros((64, 16))
        for k in range(first, end, step):
            sums += tile.load(x, (m, k), (64, 16)) @ tile.load(x, (k, 0), (16, 16))
        tile.store(y, (m, 0), sums)


@forms(AMPERE)
def test_a_loop_whose_step_is_a_variable_is_pipelined(form):
    form.compare(
        stepping, *([small((n, 80), "float16"), small((n, 16), "float32")] for n in (64, 70))
    )
    kernel = stepping.specialize(x=T.Buffer(("m", "k"), "float16"), y=T.Buffer(("m", 16)))
    assert "commit_group" in printer.script(kernel.ir_for(Target("cuda", "sm_80")))


@T.jit
def jumps(x: T.Buffer, y: T.Buffer, JUMP: T.constexpr):
    for m in tile.blocks(len(y), 64, stages=2):
        if m == 64:
            continue
        sums = tile.zeros((64, 16))
        for k in range(0, x.shape[1], 16):
            if JUMP == "before" and k == 16:
                continue
            left = tile.load(x, (m, k), (64, 16))
            if JUMP == "between" and k == 16:
                continue
            if JUMP == "between" and k == m + 48:
                break
            sums += left @ tile.load(x, (k, 0), (16, 16))
            if JUMP == "after" and k == m + 32:
                break
            if JUMP == "by value" and sums.max() > 100:
                break
        tile.store(y, (m, 0), sums - sums.T.sum(axis=1))


@pytest.mark.slow
@forms(AMPERE, HOPPER)
@pytest.mark.parametrize("jump", ["before", "between", "after", "by value"])
def test_jumps_around_the_loads(form, jump):
    form.compare(jumps, (small((200, 96), "float16"), small((200, 16))), JUMP=jump)


@T.jit
def two_products_and_a_sum(x: T.Buffer, y: T.Buffer, STAGES: T.constexpr):
    for _ in tile.blocks(1, warps=8, stages=STAGES):
        query, total = tile.load(x, (0, 0), (128, 16)), tile.zeros((128, 16))
        for k in range(0, len(x), 16):
            scores = query @ tile.load(x, (k, 0), (16, 16))
            total += query @ tile.load(x, (k, 16), (16, 16))
            total -= scores.max(axis=1, keepdims=True)
        tile.store(y, (0, 0), total)


@pytest.mark.slow
@forms(HOPPER)
@pytest.mark.parametrize("stages", [1, 2])
def test_two_loads_share_a_short_ring(form, stages):
    x, y = small((48, 32), "float16"), small((48, 16))
    form.compare(two_products_and_a_sum, (x, y), STAGES=stages)


@T.jit
def product_then_addend(x: T.Buffer, y: T.Buffer):
    for _ in tile.blocks(1, stages=2):
        query = tile.load(x, (0, 0), (64, 32))
        first, second = tile.zeros((64, 32)), tile.zeros((64, 32))
        for k in range(0, len(x), 32):
            first += query @ tile.load(x, (k, 0), (32, 32))
            bias = tile.load(x, (k, 16), (32, 32))
            second += query @ tile.load(x, (k, 32), (32, 32))
            second += bias.sum()
        tile.store(y, (0, 0), first - second)


@forms(slow=[HOPPER])
def test_a_stage_is_released_while_an_earlier_one_is_still_read(form):
    form.compare(product_then_addend, (small((96, 64), "float16"), small((64, 32))))


@T.jit
def one_after_another(x: T.Buffer, y: T.Buffer):
    for _ in tile.blocks(1):
        sums = tile.zeros((64, 8))
        for depth in (576, 640, 704):
            sums += tile.load(x, (0, 0), (64, depth)) @ tile.load(x, (8, 0), (8, depth)).T
        tile.store(y, (0, 0), sums)


@forms(slow=[HOPPER])
def test_loads_that_fit_in_shared_memory_only_one_at_a_time(form):
    form.compare(one_after_another, (small((64, 704), "float16"), small((64, 8))))


@T.jit
def unread(x: T.Buffer, y: T.Buffer):
    for _ in tile.blocks(1):
        sums, last = tile.zeros((16, 16)), tile.zeros((16, 16), x.dtype)
        for k in range(0, len(x), 16):
            _unused = last + 1
            last = tile.load(x, (k, 0), (16, 16))
            sums += tile.load(x, (k, 0), (16, 16)) @ tile.load(x, (0, k), (16, 16))
        tile.store(y, (0, 0), sums)


@forms(slow=[AMPERE])
def test_a_load_that_only_unused_code_reads(form):
    form.compare(unread, (small((32, 32), "float16"), small((16, 16))))


@T.jit
def asserting(x: T.Buffer, y: T.Buffer, limit: T.int32):
    for m in tile.blocks(len(y), 64):
        sums = tile.zeros((64, 16))
        for k in range(0, x.shape[1], 16):
            assert k < limit, "too deep"
            sums += tile.load(x, (m, k), (64, 16)) @ tile.load(x, (k, 0), (16, 16))
        tile.store(y, (m, 0), sums)


@pytest.mark.slow
@pytest.mark.parametrize("form", [Form(AMPERE), Form(HOPPER)], ids=lambda form: form.name)
def test_an_assert_in_a_pipelined_loop(form):
    x, y = small((200, 64), "float16"), small((200, 16))
    form.compare(asserting, (x, y, 64))
    with pytest.raises(ExecutionError, match="too deep"):
        form.run(asserting, x, y, 32)
