"""What `save_pretrained` calls in a quantized model. It needs no particular transformers."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from transformers.quantizers import HfQuantizer

from ferrule.quantization.checkpoints.settings import OURS


class SavingQuantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True

    def __init__(self, before_saving: Callable[[Any], None]) -> None:
        super().__init__(SimpleNamespace(quant_method=OURS))
        self._before_saving = before_saving

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: object) -> tuple[None, dict[str, str]]:
        self._before_saving(model)
        return None, {}

    def _process_model_before_weight_loading(self, *_: object, **__: object) -> None:
        """transformers 4 requires both, though it never loads with this quantizer."""

    _process_model_after_weight_loading = _process_model_before_weight_loading
