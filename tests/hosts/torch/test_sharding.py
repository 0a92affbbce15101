import multiprocessing
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ferrule
from ferrule.torch import QuantizedLinear, ShardedLinear


def cases():
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    codes, scales = random.integers(-8, 8, (6, 64)), random.random((6, 4)) / 8
    order = random.permutation(64)
    shuffled = ferrule.QuantizedWeight(codes, scales, None, 4, 16, input_order=order)
    layers = [
        QuantizedLinear.from_linear(nn.Linear(75, 21)),
        QuantizedLinear.from_linear(nn.Linear(96, 64), 4, 32, symmetric=False),  # Splits a group.
        QuantizedLinear.from_weight(shuffled),
        QuantizedLinear.from_linear(nn.Linear(96, 20), format="nvfp4"),
        QuantizedLinear.from_linear(nn.Linear(128, 20), format="fp8", block=(16, 128)),
    ]
    return [(layer, torch.randn(2, 3, layer.in_features)) for layer in layers]


def run_rank(rank, store, prepared):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank
    )
    for layer, x in prepared:
        for by in ("rows", "columns"):
            shard = ShardedLinear(layer, by)
            assert shard.part.weight.numel() < 0.55 * layer.weight.numel()
            torch.testing.assert_close(shard(x), layer(x))
    (up, x), down = prepared[1], QuantizedLinear.from_linear(nn.Linear(64, 10), 4, 16)
    hidden = ShardedLinear(up, "rows", local=True)(x).relu()
    assert hidden.shape == (2, 3, 32)
    result = ShardedLinear(down, "columns", local=True)(hidden)
    torch.testing.assert_close(result, down(up(x).relu()))
    blocks = QuantizedLinear(128, 128, format="fp8", block=(128, 128))
    for layer, by, local, message in [
        (prepared[2][0], "columns", True, "act-order"),
        (QuantizedLinear(40, 4, group_size=16), "columns", False, "split at column 20"),
        (QuantizedLinear(4, 1), "rows", False, "too few"),
        (blocks.round_activations("fp8"), "rows", False, "not for 64 x 128"),
    ]:
        with pytest.raises(ferrule.ArgumentError, match=message):
            ShardedLinear(layer, by, local=local)
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_ranks_give_the_unsharded_result(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    prepared, context = cases(), multiprocessing.get_context("fork")
    for layer, x in prepared:  # Compiled once, rather than by each rank.
        layer(x)
    ranks = [
        context.Process(target=run_rank, args=(rank, tmp_path / "store", prepared), daemon=True)
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_sharding_needs_a_process_group():
    with pytest.raises(ferrule.ArgumentError, match="init_process_group"):
        ShardedLinear(QuantizedLinear(4, 4), "rows")
