"""What a float linear layer computes, and whether a `QuantizedLinear` can compute the same."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ferrule.runtime.torch_internals import has_own_dispatch, has_own_functions, hooks_of

# Forward pre-hooks that only compute `weight` or `bias` from other tensors.
_RECOMPUTING = BasePruningMethod, SpectralNorm, WeightNorm
_CALLS = "forward", "__call__"


def is_transposed(module: Any) -> bool:
    """GPT-2 and its relatives in `transformers` have a linear layer of their own."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or is_transposed(module)


def matrix_of(layer: Any) -> Any:
    """The [N, K] weights that the layer's next call would use."""
    for hook in _recomputing_hooks(layer):
        hook(layer, ())
    return layer.weight.T if is_transposed(layer) else layer.weight


def is_recomputed(layer: Any) -> bool:
    """Whether it is pruned, or has the weight or spectral norm of `torch.nn.utils`."""
    return bool(_recomputing_hooks(layer))


def _recomputing_hooks(layer: Any) -> list[Any]:
    return [hook for _, hook in hooks_of(layer) if isinstance(hook, _RECOMPUTING)]


def added_behaviour(module: Any, kind: Any) -> str | None:
    """What a call of the module does, or may do, that a call of a plain `kind` does not."""
    if any(getattr(type(module), name) is not getattr(kind, name) for name in _CALLS):
        return f"it is a {type(module).__name__}, which has a `forward` of its own"
    if getattr(kind.forward, "__globals__", {}).get("__name__") != kind.__module__:
        return f"the `forward` of the class {kind.__name__} has been replaced"
    return added_to_instance(module)


def added_to_instance(module: torch.nn.Module) -> str | None:
    """The same, for what its class does not do."""
    if any(name in vars(module) for name in _CALLS):
        return "its `forward` has been replaced"
    for name, hook in hooks_of(module):
        # PyTorch's reparametrizations also bring hooks that save and load their tensors.
        home = getattr(hook, "__module__", None) or ""
        is_for_storage = "state_dict" in name and home.startswith("torch.nn.utils.")
        if not (is_for_storage or isinstance(hook, _RECOMPUTING)):
            return f"it has a {name}"
    return None


def unusual_tensor(module: torch.nn.Module) -> str | None:
    """One that is more than its memory, as a DTensor is."""
    for name, tensor in *module.named_parameters(), *module.named_buffers():
        if has_own_dispatch(type(tensor)) or has_own_functions(type(tensor)):
            return f"its `{name}` is a {type(tensor).__name__}"
    return None


def obstacle(layer: Any) -> str | None:
    """Why a `QuantizedLinear` in this linear layer's place could change a model, if it could."""
    if torch.nn.utils.parametrize.is_parametrized(layer):
        return "it has a parametrization"
    if type(layer) is not torch.nn.Linear and not is_transposed(layer):
        return f"it is a {type(layer).__name__}, a subclass of nn.Linear"
    if behaviour := added_behaviour(layer, type(layer)) or unusual_tensor(layer):
        return behaviour
    held = dict(layer.named_parameters()) | dict(layer.named_buffers())
    own = ("weight_", "bias_") if is_recomputed(layer) else ()
    for name in *dict(layer.named_children()), *held:
        if name not in ("weight", "bias") and not name.startswith(own):
            return f"it holds `{name}` too"
    if not layer.weight.is_floating_point() or layer.weight.layout != torch.strided:
        return "its weights are not a dense matrix of real floats"
    return None
