"""A checkpoint's settings, from the JSON files beside it. What they do not say is not guessed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ferrule.errors import FileError
from ferrule.files import open_input

OURS = "ferrule"
SECTIONS = ("quantization_config", "compression_config")
_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "modelopt", "mxfp4", OURS)
_LAYOUTS = ("gptq", "gptq_v2", "gemm")
_COMPRESSED = "int float naive pack nvfp4-pack mxfp4-pack"
# For a method, a setting that may be at any depth, and the values of it that can be read.
_VARIETIES: dict[str, tuple[str, Sequence[object]]] = {
    "compressed-tensors": (
        "format",
        [f"{kind}-quantized" for kind in _COMPRESSED.split()] + ["dense", "mixed-precision"],
    ),
    "fp8": ("fmt", ["e4m3"]),
    "modelopt": (
        "quant_algo",
        [
            "FP8",
            "FP8_PER_CHANNEL_PER_TOKEN",
            "FP8_PB_WO",
            "NVFP4",
            "W4A16_NVFP4",
            "MIXED_PRECISION",
        ],
    ),
    OURS: ("version", [1]),
}
# These are applied, or only repeat what the tensors show.
_UNDERSTOOD = """
    quant_method checkpoint_format format version bits w_bit group_size q_group_size sym zero_point
    desc_act static_groups dynamic pack_dtype config_groups data_type scale_dtype extra_config
    lm_head ignore modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize
    quant_block_list to_quant_block_names quantization_status sparsity_config kv_cache_scheme
    activation_scheme weight_block_size scale_fmt fmt expert_dtype ignored_layers modules_to_convert
    quant_algo kv_cache_quant_algo exclude_modules quantized_layers
"""
# These say how the weights were rounded, or tune another library's kernels.
_WITHOUT_EFFECT = """
    meta damp_percent damp_auto_increment true_sequential act_group_aware hyb_act mse dataset
    tokenizer batch_size pad_token_id model_seqlen cache_block_outputs model_name_or_path
    model_file_base_name module_name_preceding_first_block global_compression_ratio backend
    use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse
    fuse_max_seq_len modules_to_fuse autoround_version provider iters lr minmax_lr amp seqlen
    nsamples n_samples gradient_accumulate_steps train_bs low_gpu_mem_usage enable_minmax_tuning
    enable_quanted_input use_quant_input enable_norm_bias_tuning dequantize producer quant_library
"""
_KNOWN = frozenset((_UNDERSTOOD + _WITHOUT_EFFECT).split())


class Settings:
    def __init__(self, folder: Path) -> None:
        sources = [
            read_json(folder / name) for name in ("quant_config.json", "quantize_config.json")
        ]
        if modelopt := read_json(file := folder / "hf_quant_config.json"):
            own = as_mapping(modelopt.get("quantization", modelopt), file)
            sources.append(own | {"quant_method": "modelopt"})
        sections = _sections(folder / "config.json")
        if sections and sections[0].get("quant_method") == OURS:
            sources = []  # They describe a checkpoint that it was saved over.
        self._values = {
            key: value for each in sources + sections[:1] for key, value in each.items()
        }
        self._stated: dict[tuple[str, ...], list[Any]] = {}  # Each of 50,000 experts may ask.
        self._check(folder)
        # More than one if the files disagree, and none if there are no settings.
        named = {layout for source in sources + sections for layout in _layouts(source)}
        default = "gemm" if _is_awq(self._values) else "gptq"
        self.layouts = named or ({default} if self._values else set())
        if self.method in ("gptq", "awq") and (others := self.layouts - {*_LAYOUTS}):
            raise FileError(
                f"{folder} has the layout {min(others)!r}; expected {', '.join(_LAYOUTS)}"
            )

    @property
    def exist(self) -> bool:
        return bool(self._values)

    @property
    def method(self) -> str:
        return str(self._values.get("quant_method", _METHODS[0])).lower()

    def _check(self, folder: Path) -> None:
        if self.method not in _METHODS:
            raise FileError(
                f"{folder} is quantized by {self.method!r}; expected {', '.join(_METHODS)}"
            )
        setting, readable = _VARIETIES.get(self.method, ("", []))
        if others := [value for value in self.stated(setting) if value and value not in readable]:
            raise FileError(
                f"{folder} has the `{setting}` {others[0]!r:.60}, which is not supported; expected "
                f"{', '.join(map(str, readable))}"
            )
        for name in ("transform_config", "rotation"):
            if self._values.get(name):
                raise FileError(
                    f"{folder} rotates its activations (`{name}`), which is not supported"
                )
        if unknown := [name for name, v in self._values.items() if v and name not in _KNOWN]:
            raise FileError(
                f"{folder} has the quantization setting `{unknown[0]}`, which Ferrule does not "
                "know. If it does not change what the tensors mean, remove it from the file"
            )

    def stated(self, *names: str) -> list[Any]:
        """The values under these names at any depth: layers may have settings of their own."""
        if names not in self._stated:
            self._stated[names] = list(_find(self._values, names))
        return self._stated[names]

    def numbers(self, *names: str) -> set[int]:
        return {value for value in self.stated(*names) if type(value) is int}

    def blocks(self) -> set[tuple[int, int]]:
        """The rows and columns of each kind of block that shares a scale."""
        stated = [*self.stated("weight_block_size", "block_structure")]
        stated += [[1, size] for size in self.numbers("group_size")]
        if self.method == "modelopt" and "FP8_PB_WO" in self.stated("quant_algo"):
            stated.append([128, 128])
        return {
            (each[0], each[1])
            for each in stated
            if isinstance(each, list) and [*map(type, each)] == [int, int] and min(each) > 0
        }

    def always(self, name: str, *values: object) -> bool:
        """Whether the weights' settings have this name, and each time with one of these values."""
        if self.method == "compressed-tensors":
            found = [value for each in self.stated("weights") for value in _find(each, (name,))]
        else:
            found = self.stated(name)
        return bool(found) and all(value in values for value in found)


def _is_awq(source: dict[str, Any]) -> bool:
    return str(source.get("quant_method")).lower() == "awq" or "w_bit" in source


def _layouts(source: dict[str, Any]) -> list[str]:
    names = "checkpoint_format", "format", *["version"] * _is_awq(source)
    return [str(source[name]).lower() for name in names if source.get(name)]


def _find(value: object, names: tuple[str, ...]) -> Iterator[Any]:
    pending = [value]
    while pending:
        if isinstance(holder := pending.pop(), dict):
            yield from (holder[name] for name in names if name in holder)
            pending += [each for name, each in holder.items() if name not in names]


def _sections(config: Path) -> list[dict[str, Any]]:
    """The one that holds comes first. A part of the model, such as `text_config`, may have it."""
    content = read_json(config)
    found = [as_mapping(each, config) for each in _find(content, SECTIONS) if each]
    if not any(map(content.get, SECTIONS)) and any(each != found[0] for each in found):
        raise FileError(
            f"the parts of the model in {config} have different `quantization_config`s. Put the "
            "one for the layers that you need at the top level"
        )
    return found


def read_json(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    with open_input(file) as opened:
        try:
            content = json.load(opened)
        except (ValueError, RecursionError) as error:
            raise FileError(f"{file} is not valid JSON: {error}") from None
    return as_mapping(content, file)


def as_mapping(value: object, file: Path) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FileError(f"{file} has {value!r:.40} where a JSON object is expected")
    return value
