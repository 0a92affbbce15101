"""A transformers model from a quantized checkpoint, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import importlib.util
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ferrule.errors import ArgumentError, FileError, ToolchainError
from ferrule.files import PathLike, as_path
from ferrule.hosts.torch.pretrained.filling import fill
from ferrule.quantization.checkpoints.reading import Checkpoint
from ferrule.quantization.checkpoints.settings import Settings
from ferrule.quantization.checkpoints.tensors import indexed_files

_DTYPES = "auto", "float32", "float16", "bfloat16"


def from_pretrained(
    folder_or_name: PathLike,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | str | None = None,
    activations: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """The model that the checkpoint's config names, with its quantized layers as Ferrule's.

    It is built on `meta`, so it never holds those layers' weights as floats. `dtype` is that of its
    other weights. `activations` holds for the layers whose weights can take it.
    `options` change its config, as `attn_implementation` does.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ToolchainError(
            "from_pretrained needs transformers. Run `pip install 'ferrule[transformers]'`"
        )
    from ferrule.hosts.torch.pretrained import transformers_models as models

    name = str(dtype or "auto").removeprefix("torch.")
    if name not in _DTYPES:
        raise ArgumentError(f"dtype is one of {', '.join(_DTYPES)}; not {dtype!r:.60}")
    if options.pop("trust_remote_code", None):
        raise ArgumentError(
            "from_pretrained runs no code from a checkpoint. Leave out `trust_remote_code`, or "
            "build the model yourself and call load_quantized"
        )
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ArgumentError(f"PyTorch cannot use the device {device!r:.60}: {error}") from None
    folder = as_path(folder_or_name)
    if not folder.is_dir():
        folder = _download(folder_or_name, revision)
    elif revision is not None:
        raise ArgumentError(f"{folder} is a folder, so it has no revisions")
    whole = folder / "model.safetensors"  # As in transformers, other files then do not count.
    checkpoint = Checkpoint(whole if whole.exists() and not indexed_files(folder) else folder)
    model = models.blank_model(folder, getattr(torch, name, None), options)
    derived = models.adapt(checkpoint, model)
    progress = partial(models.progress_bar, desc="Loading weights")
    fill(model, checkpoint, derived, progress, activations)
    model.name_or_path = model.config.name_or_path = str(folder_or_name)
    return model.to(device).eval()


def _download(name: PathLike, revision: str | None) -> Path:
    """The settings first, so that an unsupported checkpoint is refused before its weights come."""
    from huggingface_hub import snapshot_download

    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileError(f"{name} is not a folder, nor the name of a model on the Hub")

    def fetch(*patterns: str) -> Path:
        try:  # What is left out holds the same weights again, for other libraries.
            return Path(
                snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=[*patterns],
                    ignore_patterns=["*/*", "consolidated*"],
                )
            )
        except (OSError, ValueError) as error:
            raise FileError(f"{name} is not a folder, and the Hub says: {error}") from error

    folder = fetch("*config.json", "*.index.json")
    if not Settings(folder).exist:
        raise FileError(
            f"{name} is not quantized. Load it with transformers, and call quantize_model"
        )
    shards = indexed_files(folder)
    folder = fetch("*config.json", "*.index.json", *shards or ["*.safetensors"])
    if shards and not any((folder / shard).exists() for shard in shards):  # The index is stale.
        fetch("model.safetensors")
    return folder
