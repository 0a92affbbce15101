"""Rounds a model's linear layers and experts by GPTQ, in one pass over samples of its input.

Each batch goes through the model in a coroutine, which stops in front of every layer. When all have
stopped, that layer is rounded, and they go on with its new weights. So each layer sees the errors
of those before it, only one layer's inputs are held, and the model may have any structure.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from greenlet import getcurrent, greenlet

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.calibrated_layers import Experts, Inputs, Linear, with_weight
from ferrule.hosts.torch.converting.float_experts import Projection, is_experts
from ferrule.quantization.formats import Scheme
from ferrule.quantization.padding import Mask, masks_of, real_tokens
from ferrule.quantization.weights import QuantizedWeight


class _Run(greenlet):
    """One batch, on its way through the model."""

    def __init__(self, model: torch.nn.Module, batch: object, number: int) -> None:
        super().__init__()
        self._model, self._batch, self._number = model, batch, number
        self._masks: list[Mask] = []
        self.stop: tuple[str, Inputs] | None = None  # The layer ahead, and its inputs.

    def run(self) -> None:
        try:
            if isinstance(self._batch, Mapping):
                self._masks = _masks(self._model, self._batch)
                self._model(**self._batch)
            elif isinstance(self._batch, tuple | list):
                self._model(*self._batch)
            else:
                self._model(self._batch)
        except Exception as error:
            error.add_note(f"This was in batch {self._number} of `calibration`.")
            raise

    def wait_at(self, name: str, inputs: Inputs) -> None:
        assert self.parent is not None
        self.stop = name, inputs
        with _keeping_modes(inputs[0].device.type):
            self.parent.switch()
        self.stop = None

    def tokens_in(self, x: torch.Tensor) -> torch.Tensor:
        """The rows of a layer's input, less any that are padding."""
        if (kept := real_tokens(x.shape, self._masks)) is not None:
            x = x[torch.from_numpy(kept).to(x.device)]
        return x.reshape(-1, x.shape[-1])


def _masks(model: torch.nn.Module, batch: Mapping[str, object]) -> list[Mask]:
    given = {name: x for name, x in batch.items() if isinstance(x, torch.Tensor)}
    if "labels" in given and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        # They stand for the decoder's input, and transformers pads them with this number.
        given.setdefault("decoder_attention_mask", given["labels"] != -100)
    return masks_of({name: (x != 0).cpu() if "mask" in name else x for name, x in given.items()})


@contextlib.contextmanager
def _keeping_modes(device_type: str) -> Iterator[None]:
    """PyTorch keeps these for each thread, so other coroutines would change them."""
    grad, autocast = torch.is_grad_enabled(), torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type)
    try:
        yield
    finally:
        torch.set_grad_enabled(grad)
        torch.set_autocast_enabled(device_type, autocast)
        torch.set_autocast_dtype(device_type, dtype)


class _Calibration:
    def __init__(self, layers: Mapping[str, Linear | Experts], scheme: Scheme) -> None:
        self._layers, self._scheme = layers, scheme
        self.weights: dict[str, list[QuantizedWeight]] = {}
        self._latest: dict[str, list[Projection]] = {}  # The floats of the last layer called.

    def forward(self, name: str, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        """Stands in for that of a layer, which itself stays as it is."""
        layer, run = self._layers[name], getcurrent()
        if not isinstance(run, _Run):
            raise ArgumentError(f"calibration cannot follow `{name}`: another thread calls it")
        x, *_ = inputs = layer.inputs(*args, **kwargs)
        if not isinstance(x, torch.Tensor):
            raise ArgumentError(
                f"`{name}` takes a tensor, but `calibration` gives it a {type(x).__name__}"
            )
        if x.shape[-1:] != (layer.in_features,):
            raise ArgumentError(
                f"`{name}` takes {layer.in_features} features, but `calibration` gives it a "
                f"tensor of shape {tuple(x.shape)}"
            )
        if name not in self.weights and run.tokens_in(x).numel():
            run.wait_at(name, inputs)
        if name not in self._latest:
            if name not in self.weights:  # There are no tokens.
                return layer.run(layer.projections(), inputs)
            self._latest.clear()
            self._latest[name] = list(map(with_weight, layer.projections(), self.weights[name]))
        return layer.run(self._latest[name], inputs)

    def complete(self, runs: Sequence[_Run]) -> None:
        position = {name: i for i, name in enumerate(self._layers)}
        device_type = next(iter(self._layers.values())).projections()[0].matrix.device.type
        ready = runs
        while True:
            for run in ready:
                with _keeping_modes(device_type):
                    run.switch()
            # Batches can part, as among experts. The layer that was defined first then goes first.
            names = (run.stop[0] for run in runs if run.stop)
            if (name := min(names, key=position.__getitem__, default=None)) is None:
                return
            # The first to start is the last to end, in case a call sets something and restores it.
            ready = [run for run in reversed(runs) if run.stop and run.stop[0] == name]
            calls = (tuple(map(run.tokens_in, run.stop[1])) for run in ready if run.stop)
            try:
                self.weights[name] = self._layers[name].round(self._scheme, calls)
            except ArgumentError as error:
                raise ArgumentError(f"`{name}` cannot be calibrated: {error}") from None
            logging.getLogger("ferrule").info(
                "calibrated %s (%d of %d)", name, len(self.weights), len(position)
            )


def calibrate(
    model: torch.nn.Module, names: Sequence[str], scheme: Scheme, batches: Iterable[object]
) -> dict[str, list[QuantizedWeight]]:
    """The matrices of those of the named layers that the batches reach. The model is unchanged."""
    if isinstance(batches, Mapping | torch.Tensor | str) or not isinstance(batches, Iterable):
        raise ArgumentError(
            "`calibration` is a list, or another iterable, of what the model takes; but this is a "
            f"{type(batches).__name__}. For one batch, say calibration=[batch]"
        )
    if not (runs := [_Run(model, batch, number) for number, batch in enumerate(batches)]):
        raise ArgumentError("`calibration` has no batches")
    modules = {name: model.get_submodule(name) for name in names}
    layers = {name: Experts(m) if is_experts(m) else Linear(m) for name, m in modules.items()}
    if absent := [name for name, layer in layers.items() if layer.projections()[0].matrix.is_meta]:
        raise ArgumentError(f"`{absent[0]}` is on the `meta` device, so it cannot be calibrated")
    if not layers:
        return {}
    calibration = _Calibration(layers, scheme)
    with contextlib.ExitStack() as stack:
        # A model may enter this mode, and its batches then need not leave it in order.
        stack.enter_context(torch.inference_mode(torch.is_inference_mode_enabled()))
        stack.enter_context(torch.no_grad())
        _prepare(model, stack)
        for name, module in modules.items():
            module.forward = partial(calibration.forward, name)
            stack.callback(delattr, module, "forward")
        for run in runs:
            stack.callback(run.throw)  # Unwinds those that an error has left waiting.
        calibration.complete(runs)
    if missed := [name for name in names if name not in calibration.weights]:
        warnings.warn(
            f"`calibration` did not reach {len(missed)} of the layers, such as `{missed[0]}`, so "
            "their weights are rounded to the nearest codes",
            stacklevel=3,
        )
    return calibration.weights


def _prepare(model: torch.nn.Module, undoing: contextlib.ExitStack) -> None:
    # The fused path of nn.TransformerEncoder does not call its layers.
    attention = torch.backends.mha
    undoing.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
    attention.set_fastpath_enabled(False)
    undoing.enter_context(torch.compiler.set_stance("force_eager"))
    for module in model.modules():
        undoing.callback(setattr, module, "training", module.training)
        # transformers would keep every layer's keys and values, for every batch.
        if getattr(getattr(module, "config", None), "use_cache", None) is True:
            undoing.callback(setattr, module.config, "use_cache", True)
            module.config.use_cache = False
    model.eval()
