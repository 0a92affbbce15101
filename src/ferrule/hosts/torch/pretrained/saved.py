"""How a transformers model's config names the formats of its layers, for `save_pretrained`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ferrule.errors import FileError
from ferrule.hosts.torch.embedding import QuantizedEmbedding
from ferrule.hosts.torch.experts import QuantizedExperts
from ferrule.hosts.torch.linear import QuantizedLinear, activations_of, format_of
from ferrule.quantization.checkpoints.reading import Checkpoint
from ferrule.quantization.checkpoints.settings import OURS

_GROUPS = "quantized_layers"
_OPTIONS = (
    *("format", "group_size", "symmetric", "block"),
    *("activations", "activation_scale", "int8_activations"),
)


def make_savable(model: Any) -> None:
    """Serves each transformers model in it: the whole, its parts, or what a wrapper holds."""
    for part in filter(_is_of_transformers, model.modules()):
        from ferrule.hosts.torch.pretrained.quantizer import SavingQuantizer

        if getattr(part, "hf_quantizer", None) is None:
            part.hf_quantizer = SavingQuantizer(_record_formats)
        # It may be saved as a part of a model that shares its config.
        if part is model and model.base_model is model:
            _record_formats(model)


def _is_of_transformers(module: Any) -> bool:
    kinds = ((kind.__module__, kind.__name__) for kind in type(module).__mro__)
    return ("transformers.modeling_utils", "PreTrainedModel") in kinds


def _record_formats(model: Any) -> None:
    groups: dict[tuple[tuple[str, Any], ...], list[str]] = defaultdict(list)
    stacks: set[object] = set()
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            stacks |= {*module.children()}
            groups[tuple(format_of(module.down).items())].append(name)
        elif isinstance(module, QuantizedLinear | QuantizedEmbedding) and module not in stacks:
            options = format_of(module) | activations_of(module)
            groups[tuple(options.items())].append(name)
    if groups:
        listed = [{**dict(options), "names": names} for options, names in groups.items()]
        model.config.quantization_config = {"quant_method": OURS, "version": 1, _GROUPS: listed}
        # Or transformers would save in the layout of its old checkpoints, and rearrange codes.
        model._weight_conversions = []


def recorded_formats(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """The options of each layer, by its name in the module that was converted."""
    formats: dict[str, dict[str, Any]] = {}
    match checkpoint.settings.stated(_GROUPS):
        case [list(groups)] if groups:
            pass
        case _:
            raise FileError(f"the settings of {checkpoint.path} have no list of `{_GROUPS}`")
    for group in groups:
        match group:
            case {"names": list(names), **options} if options.keys() <= {*_OPTIONS}:
                formats |= {str(name): {str(k): v for k, v in options.items()} for name in names}
            case _:
                raise FileError(
                    f"each of the `{_GROUPS}` of {checkpoint.path} has `names`, and may have "
                    f"{', '.join(_OPTIONS)}; but one is {group!r:.200}"
                )
    return formats
