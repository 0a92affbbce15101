"""Plugins as PyTorch operators, and quantized linear layers."""

import importlib.util
from typing import Any

from ferrule.errors import ToolchainError

if importlib.util.find_spec("torch") is None:
    raise ToolchainError("`ferrule.torch` needs PyTorch. Run `pip install 'ferrule[torch]'`")

from ferrule.engine.building.tuning import CallTimer, winner
from ferrule.hosts.torch import direct_calls
from ferrule.hosts.torch.converting.models import quantize_model
from ferrule.hosts.torch.linear import QuantizedLinear
from ferrule.hosts.torch.modules import PluginModule
from ferrule.hosts.torch.onnx_export import export_onnx, onnx_translations
from ferrule.hosts.torch.operators import operator
from ferrule.hosts.torch.pretrained.filling import load_quantized
from ferrule.hosts.torch.pretrained.loading import from_pretrained
from ferrule.hosts.torch.sharding import ShardedLinear
from ferrule.hosts.torch.tuning import pin_tactics
from ferrule.plugins.calling.watched import use_torch_host

use_torch_host(direct_calls)


def tune(model: Any, /, *args: Any, **kwargs: Any) -> dict[str, int]:
    """Call the model, time the tactics of its plugins' modules, and pin the winners in them.

    Returns the tactic of each module that has a choice, by the module's name.
    """
    return pin_tactics(model, lambda: model(*args, **kwargs), CallTimer().seconds, winner)


__all__ = [
    "PluginModule",
    "QuantizedLinear",
    "ShardedLinear",
    "export_onnx",
    "from_pretrained",
    "load_quantized",
    "onnx_translations",
    "operator",
    "quantize_model",
    "tune",
]
