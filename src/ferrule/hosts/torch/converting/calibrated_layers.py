"""For each kind of layer: rounding it for samples of its inputs, and running it once rounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.float_experts import (
    Projection,
    activated,
    layout_of,
    projections_of,
)
from ferrule.hosts.torch.converting.float_layers import matrix_of
from ferrule.quantization.formats import Scheme
from ferrule.quantization.gptq import calibrated
from ferrule.quantization.weights import QuantizedWeight

Inputs = tuple[torch.Tensor, ...]  # Of one call. Each has a row for each token.

# An expert sees a sample of all the layer's tokens beside its own. Both figures are per column of
# a matrix: how many tokens the sample has, and how many of the expert's own they count as.
_SAMPLE_SIZE, _SAMPLE_WORTH = 4, 0.5


def with_weight(projection: Projection, weight: QuantizedWeight) -> Projection:
    return projection._replace(matrix=torch.from_numpy(weight.dequantize()).to(projection.matrix))


def _rounded(projection: Projection, scheme: Scheme, moments: torch.Tensor) -> QuantizedWeight:
    return calibrated(projection.matrix.cpu().float().numpy(), scheme, moments.cpu().numpy())


class Linear:
    def __init__(self, module: Any) -> None:
        self._module, self.in_features = module, matrix_of(module).shape[1]

    @staticmethod
    def inputs(input: torch.Tensor) -> Inputs:
        return (input,)

    def projections(self) -> list[Projection]:
        return [Projection(matrix_of(self._module).detach(), self._module.bias)]

    def run(self, projections: Sequence[Projection], inputs: Inputs) -> torch.Tensor:
        return torch.nn.functional.linear(*inputs, *projections[0])

    def round(self, scheme: Scheme, calls: Iterator[Inputs]) -> list[QuantizedWeight]:
        (projection,) = self.projections()
        moments = projection.matrix.new_zeros([self.in_features] * 2, dtype=torch.float32)
        for (x,) in calls:
            x = x.to(moments)
            moments.addmm_(x.T, x)
        return [_rounded(projection, scheme, moments)]


class Experts:
    """Each expert is rounded for the tokens that are routed to it, by their routing weights.

    Those alone are often fewer than its columns, and GPTQ would then move errors to where other
    tokens meet them. So it is also rounded for a sample of all tokens, which decides for an expert
    that has none, and fades beside many.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._layout = module, layout_of(module)
        self.in_features = self._layout.hidden_size

    @staticmethod
    def inputs(
        hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> Inputs:
        return hidden_states, top_k_index, top_k_weights

    def projections(self) -> list[Projection]:
        return projections_of(self._module, self._layout)

    def _inner(self, gate: Projection, up: Projection, x: torch.Tensor) -> torch.Tensor:
        return activated(gate(x), up(x), **self._layout.activation)

    def run(self, projections: Sequence[Projection], inputs: Inputs) -> torch.Tensor:
        x, ids, routing = inputs
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(self._layout.experts):
            gate, up, down = projections[3 * expert : 3 * expert + 3]
            tokens, slots = torch.where(ids == expert)
            result = down(self._inner(gate, up, x[tokens])).float()
            total.index_add_(0, tokens, result * routing[tokens, slots, None].float())
        return total.to(x.dtype)

    def round(self, scheme: Scheme, calls: Iterator[Inputs]) -> list[QuantizedWeight]:
        x, ids, routing = map(torch.cat, zip(*calls, strict=True))
        if not routing.isfinite().all():
            raise ArgumentError("the calibration data gives it routing weights that are not finite")
        widest = max(self._layout.hidden_size, self._layout.intermediate_size)
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")
        sample = x[order[: _SAMPLE_SIZE * widest]].float()
        weights, projections = [], self.projections()
        with torch.autocast(x.device.type, enabled=False):
            shared = _sample_moments(sample)
            for expert in range(self._layout.experts):
                gate, up, down = projections[3 * expert : 3 * expert + 3]
                tokens, slots = torch.where((ids == expert) & (routing != 0))
                own, shares = x[tokens].float(), routing[tokens, slots, None].float()
                shares /= shares.square().mean().sqrt()
                moments = _moments(own * shares) + shared
                weights += [_rounded(each, scheme, moments) for each in (gate, up)]
                gate, up = with_weight(gate, weights[-2]), with_weight(up, weights[-1])
                moments = _moments(self._inner(gate, up, own) * shares)
                moments += _sample_moments(self._inner(gate, up, sample))
                weights.append(_rounded(down, scheme, moments))
        return weights


def _moments(x: torch.Tensor) -> torch.Tensor:
    return x.T @ x


def _sample_moments(x: torch.Tensor) -> torch.Tensor:
    moments = _moments(x) * min(_SAMPLE_WORTH * x.shape[1] / len(x), 1)
    # An expert that the samples seldom choose is for other data, where columns correlate otherwise.
    moments.diagonal().mul_(2)
    return moments
