"""Which of a calibration batch's tokens are padding, by transformers' names for its inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # False for padding.


def masks_of(batch: Mapping[str, Any]) -> list[Mask]:
    """That of the model's input, and that of its decoder's, for those that the batch has."""
    names = "attention_mask", "decoder_attention_mask"
    masks = [np.asarray(batch[name]) != 0 for name in names if name in batch]
    if "decoder_attention_mask" not in batch:
        inputs = "decoder_input_ids", "decoder_inputs_embeds"
        masks += [np.ones(batch[name].shape[:2], bool) for name in inputs if name in batch]
    return masks


def real_tokens(shape: tuple[int, ...], masks: Sequence[Mask]) -> Mask | None:
    """The rows to keep of a layer's input, or None if no mask has an entry for each.

    An encoder's and a decoder's tokens cannot be told apart when they are equally many. Then only
    what both masks call padding is left out, so that no real token is lost.
    """
    fitting = [mask.reshape(shape[:-1]) for mask in masks if _fits(shape[:-1], mask.shape)]
    return np.asarray(np.any(fitting, axis=0)) if fitting else None


def _fits(tokens: tuple[int, ...], mask: tuple[int, ...]) -> bool:
    # OPT flattens the batch in front of a layer, and DeepSeek's latents have an axis for one head.
    return tokens in (mask, (math.prod(mask),), (*mask[:1], 1, *mask[1:]))
