"""What an experts module of transformers computes, and whether `QuantizedExperts` can too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.float_layers import added_to_instance, unusual_tensor


class Layout(NamedTuple):
    experts: int
    hidden_size: int
    intermediate_size: int
    has_bias: bool
    is_interleaved: bool  # Whether gate and up have alternate rows, as in gpt-oss.
    activation: dict[str, Any]  # The plugin's fields.

    def halves(self) -> tuple[slice, slice]:
        """Where the gate's rows and the up projection's are, in an expert's `gate_up_proj`."""
        if self.is_interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(self.intermediate_size), slice(self.intermediate_size, None)


class Projection(NamedTuple):
    """An expert's gate, up projection or down projection."""

    matrix: torch.Tensor  # [N, K]
    bias: torch.Tensor | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.matrix.to(x), None if self.bias is None else self.bias.to(x))


def is_experts(module: torch.nn.Module) -> bool:
    """transformers gives this `forward` to modules whose computation another may take over."""
    home = getattr(type(module).forward, "__globals__", {}).get("__name__")
    return home == "transformers.integrations.moe"


def matrices_of(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """[E, 2I, H] and [E, H, I]."""
    both = module.gate_up_proj, module.down_proj
    return (both[0].mT, both[1].mT) if module.is_transposed else both


def projections_of(module: Any, layout: Layout) -> list[Projection]:
    """Views of the first expert's gate, up and down projections, then the second's, and so on."""
    gate_up, down = (matrix.detach() for matrix in matrices_of(module))
    stacks = [(gate_up, "gate_up_proj_bias", rows) for rows in layout.halves()]
    return [
        Projection(
            matrices[expert, rows],
            getattr(module, bias).detach()[expert, rows] if layout.has_bias else None,
        )
        for expert in range(layout.experts)
        for matrices, bias, rows in [*stacks, (down, "down_proj_bias", slice(None))]
    ]


def layout_of(module: Any) -> Layout:
    """Raises `ArgumentError` with the reason, if the module does what the plugin does not."""
    if not module.has_gate:
        raise ArgumentError("its experts have no gate")
    if getattr(module, "has_post_expert_norm", False):
        raise ArgumentError("it normalizes each expert's result")
    if reason := added_to_instance(module) or unusual_tensor(module):
        raise ArgumentError(reason)
    known = [name + end for name in ("gate_up_proj", "down_proj") for end in ("", "_bias")]
    for name, _ in *module.named_parameters(), *module.named_buffers():
        if name not in known or (name.endswith("_bias") and not module.has_bias):
            raise ArgumentError(f"it holds `{name}` too")
    experts, hidden_size, intermediate_size = matrices_of(module)[1].shape
    return Layout(experts, hidden_size, intermediate_size, module.has_bias, *_activation(module))


def _activation(module: Any) -> tuple[bool, dict[str, str | float]]:
    """Found by trying it, since each model has its own code and its own names for constants."""
    values = torch.tensor([-1e4, -30, -3, -0.7, 0.2, 1.5, 5, 30, 1e4], device="cpu")
    gate, up = torch.cartesian_prod(values, values).T[:, None]
    for is_interleaved, joined in enumerate([torch.cat([gate, up]), torch.cat([gate, up]).T]):
        with torch.no_grad():
            found = module._apply_gate(joined.reshape(1, -1))
        for fields in _candidates(module):
            if torch.allclose(found, activated(gate, up, **fields), rtol=1e-5, atol=1e-5):
                return bool(is_interleaved), fields
    raise ArgumentError("its activation is not SiLU or tanh's GELU, times the up projection")


def _candidates(module: Any) -> Iterator[dict[str, Any]]:
    def numbers(word: str) -> list[float]:
        named = (value for name, value in vars(module).items() if word in name)
        return [float(x) for x in named if isinstance(x, int | float) and 0 < x < torch.inf]

    for limit in 0.0, *numbers("limit"):
        yield {"activation": "gelu_tanh", "limit": limit}
        for alpha in 1.0, *numbers("alpha"):
            for up_offset in 0.0, 1.0:
                yield {"activation": "silu", "limit": limit, "alpha": alpha, "up_offset": up_offset}


def activated(
    gate: torch.Tensor,
    up: torch.Tensor,
    activation: str,
    limit: float,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> torch.Tensor:
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    return gate * torch.sigmoid(alpha * gate) * (up + up_offset)
