"""What loading uses of transformers, private too: a blank model, and the names of its tensors."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.initialization import meta_device_safe_creation_ops
from transformers.utils.logging import tqdm as progress_bar

from ferrule.errors import ArgumentError, FileError
from ferrule.hosts.torch.pretrained.filling import Source
from ferrule.hosts.torch.pretrained.saved import recorded_formats
from ferrule.quantization.checkpoints.reading import Checkpoint, owner
from ferrule.quantization.checkpoints.settings import OURS, SECTIONS, read_json

__all__ = ["adapt", "blank_model", "progress_bar"]


def blank_model(folder: Path, dtype: torch.dtype | None, options: Mapping[str, Any]) -> Any:
    """Its parameters are on `meta`, and the buffers that it computes are real."""
    config = _config(folder, options)
    names = config.architectures or ["no `architectures`"]
    kind = getattr(transformers, str(names[0]), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise FileError(
            f"the config of {folder} has {names[0]}, but must name a model of transformers "
            f"{transformers.__version__}. Build the model yourself, and call load_quantized"
        )
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    with torch.device("meta"), meta_device_safe_creation_ops():
        model = kind._from_config(config, dtype=dtype)  # type: ignore[attr-defined]
    if wide := model._get_dtype_plan(dtype):
        pattern = "|".join(name.replace("*", ".*") for name in wide)
        for key, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern, key) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
    for key, buffer in list(model.named_non_persistent_buffers()):
        holder, _, name = key.rpartition(".")
        setattr(model.get_submodule(holder), name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    if model.can_generate() and read_json(folder / "generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _config(folder: Path, options: Mapping[str, Any]) -> Any:
    try:
        config, unknown = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **options
        )
    except Exception as error:  # Its validators raise errors of many kinds.
        raise FileError(f"transformers cannot read the config of {folder}: {error}") from error
    if names := unknown.keys() & options:
        raise ArgumentError(f"`{min(names)}` is not an option, nor a setting of {folder}'s config")
    pending = [config]
    while pending:  # The model will name its own formats.
        settings = vars(pending.pop())
        for section in SECTIONS:
            settings.pop(section, None)
        pending += [x for x in settings.values() if isinstance(x, transformers.PreTrainedConfig)]
    return config


def adapt(checkpoint: Checkpoint, model: Any) -> dict[str, Source]:
    """Gives tensors the model's names, and takes out those that it joins, splits or permutes.

    Returns what it makes of those.
    """
    modules = dict(model.named_modules())
    if checkpoint.settings.method == OURS and recorded_formats(checkpoint).keys() <= modules.keys():
        return {}  # It was converted as a whole, and so was saved as it is.
    transforms = get_model_conversion_mapping(model)
    checkpoint.rename(_new_names(checkpoint, model, transforms).get)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state = model.state_dict()
    experts: dict[str, str] = {}
    groups: dict[str, list[tuple[str, str, Source]]] = defaultdict(list)
    for key in sorted(checkpoint.tensors, key=dot_natural_key) if converters else ():
        is_quantized = owner(key) in checkpoint.layers or _is_saved_codes(checkpoint, key)
        weight = f"{owner(key)}.weight" if is_quantized else key
        target, pattern = rename_source_key(weight, [], converters)
        if pattern is None or target not in state:
            continue
        if not is_quantized:
            groups[target].append((key, pattern, Source.of(checkpoint.tensors.pop(key))))
        elif projection := _projection(by_pattern[pattern], pattern, target):
            *_, expert, _, part = key.split(".")
            experts[key] = f"{owner(target)}.{expert}.{projection}.{part}"
        else:
            raise FileError(
                f"transformers rearranges `{weight}` of {checkpoint.path} into `{target}`, which "
                "cannot be done to quantized weights"
            )
    checkpoint.rename(lambda key: experts.get(key, key))

    def convert(target: str, is_real: bool) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(by_pattern[groups[target][0][1]])
        for key, pattern, source in groups[target]:
            converter.add_tensor(target, key, pattern, source.read if is_real else source.like)
        try:
            made = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise FileError(f"{checkpoint.path}: `{target}` cannot be made: {error}") from error
        return {key: x[0] if isinstance(x, list) else x for key, x in made.items()}

    def read(target: str, key: str) -> torch.Tensor:
        return convert(target, is_real=True)[key].contiguous()

    return {
        key: Source(like, partial(read, target, key))
        for target in groups
        for key, like in convert(target, is_real=False).items()
    }


def _projection(converter: Any, pattern: str, target: str) -> str | None:
    """Which of an expert's matrices has this pattern, if the converter only stacks them."""
    steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
    stacking = ("MergeModulelist", 0)
    if target.endswith(".down_proj") and steps == [stacking]:
        return "down_proj"
    if target.endswith(".gate_up_proj") and steps == [stacking, ("Concatenate", 1)]:
        return ("gate_proj", "up_proj")[converter.source_patterns.index(pattern)]
    return None


def _is_saved_codes(checkpoint: Checkpoint, key: str) -> bool:
    return checkpoint.settings.method == OURS and checkpoint.tensors[key].dtype.name == "int8"


def _new_names(checkpoint: Checkpoint, model: Any, transforms: Iterable[Any]) -> dict[str, str]:
    """The model's name for each tensor, but for those that it says it does not need."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    prefix, spare = f"{model.base_model_prefix}.", model._keys_to_ignore_on_load_unexpected or ()
    names, state = {}, model.state_dict()
    for key in sorted(checkpoint.tensors, key=dot_natural_key):
        # A rule may end in `.weight`, and is then meant for all that stands for the weight.
        part = key.rpartition(".")[2] if owner(key) in checkpoint.layers else None
        renamed, _ = rename_source_key(f"{owner(key)}.weight" if part else key, renamings, [])
        renamed = f"{owner(renamed)}.{part}" if part else renamed
        choices = renamed, prefix + renamed, renamed.removeprefix(prefix), key
        # A model holds all its experts in one module, and a checkpoint has a layer for each.
        homes = (owner(re.sub(r"(?<=\.experts\.)\d+\..*", "", name)) for name in choices)
        placed = [name for name, home in zip(choices, homes, strict=True) if home in modules]
        is_wanted = placed and (part or placed[0] in state)
        if is_wanted or not any(re.search(pattern, renamed) for pattern in spare):
            names[key] = [*placed, renamed][0]
    return names
