"""Rounds a model's linear layers by GPTQ, in one pass over samples of its input.

Each batch goes through the model in a coroutine, which stops in front of every layer. When all have
stopped, that layer is rounded, and they go on with its new weights. So each layer sees the errors
of those before it, only one layer's inputs are held, and the model may have any structure.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from greenlet import getcurrent, greenlet

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.float_layers import matrix_of
from ferrule.quantization.formats import Scheme
from ferrule.quantization.gptq import calibrated, is_masked_by
from ferrule.quantization.weights import QuantizedWeight


class _Run(greenlet):
    """One batch, on its way through the model."""

    def __init__(self, model: torch.nn.Module, batch: object, number: int) -> None:
        super().__init__()
        self._model, self._batch, self._number = model, batch, number
        self.stop: tuple[str, torch.Tensor] | None = None  # The layer ahead, and its input.

    def run(self) -> None:
        try:
            if isinstance(self._batch, Mapping):
                self._model(**self._batch)
            elif isinstance(self._batch, tuple | list):
                self._model(*self._batch)
            else:
                self._model(self._batch)
        except Exception as error:
            error.add_note(f"This was in batch {self._number} of `calibration`.")
            raise

    def wait_at(self, name: str, x: torch.Tensor) -> None:
        assert self.parent is not None
        self.stop = name, x
        with _keeping_modes(x.device.type):
            self.parent.switch()
        self.stop = None

    def tokens_in(self, x: torch.Tensor) -> torch.Tensor:
        """The rows of a layer's input, less any that are padding."""
        mask = self._batch.get("attention_mask") if isinstance(self._batch, Mapping) else None
        if isinstance(mask, torch.Tensor) and is_masked_by(x.shape, mask.shape):
            x = x[mask.to(x.device).reshape(x.shape[:-1]) != 0]
        return x.reshape(-1, x.shape[-1])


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
    def __init__(self, layers: Mapping[str, torch.nn.Module], scheme: Scheme) -> None:
        self._layers, self._scheme = layers, scheme
        self.weights: dict[str, QuantizedWeight] = {}
        self._latest: dict[str, torch.Tensor] = {}  # The floats of the last layer to be called.

    def forward(self, name: str, input: torch.Tensor) -> torch.Tensor:
        """Stands in for that of a layer, which itself stays as it is."""
        layer, run = self._layers[name], getcurrent()
        if not isinstance(run, _Run):
            raise ArgumentError(f"calibration cannot follow `{name}`: another thread calls it")
        if not isinstance(input, torch.Tensor):
            raise ArgumentError(
                f"`{name}` takes a tensor, but `calibration` gives it a {type(input).__name__}"
            )
        if name not in self.weights and run.tokens_in(input).numel():
            run.wait_at(name, input)
        if name not in self._latest:
            matrix = matrix_of(layer)
            if name not in self.weights:  # There are no tokens.
                return torch.nn.functional.linear(input, matrix, layer.bias)
            self._latest = {name: torch.from_numpy(self.weights[name].dequantize()).to(matrix)}
        return torch.nn.functional.linear(input, self._latest[name], layer.bias)

    def complete(self, runs: Sequence[_Run]) -> None:
        position = {name: i for i, name in enumerate(self._layers)}
        ready = runs
        while True:
            for run in ready:
                with _keeping_modes(matrix_of(next(iter(self._layers.values()))).device.type):
                    run.switch()
            # Batches can part, as among experts. The layer that was defined first then goes first.
            names = (run.stop[0] for run in runs if run.stop)
            if (name := min(names, key=position.__getitem__, default=None)) is None:
                return
            # The first to start is the last to end, in case a call sets something and restores it.
            ready = [run for run in reversed(runs) if run.stop and run.stop[0] == name]
            self.weights[name] = self._rounded(name, ready)

    def _rounded(self, name: str, runs: Sequence[_Run]) -> QuantizedWeight:
        matrix = matrix_of(self._layers[name]).detach()
        moments = matrix.new_zeros(matrix.shape[1], matrix.shape[1], dtype=torch.float32)
        for run in runs:
            assert run.stop is not None
            x = run.tokens_in(run.stop[1]).to(moments)
            if x.shape[1] != len(moments):
                raise ArgumentError(
                    f"`{name}` takes {len(moments)} features, but `calibration` gives {x.shape[1]}"
                )
            moments.addmm_(x.T, x)
        try:
            return calibrated(matrix.cpu().float().numpy(), self._scheme, moments.cpu().numpy())
        except ArgumentError as error:
            raise ArgumentError(f"`{name}` cannot be calibrated: {error}") from None


def calibrate(
    model: torch.nn.Module, names: Sequence[str], scheme: Scheme, batches: Iterable[object]
) -> dict[str, QuantizedWeight]:
    """The weights of those of the named layers that the batches reach. The model is not changed."""
    if isinstance(batches, Mapping | torch.Tensor | str) or not isinstance(batches, Iterable):
        raise ArgumentError(
            "`calibration` is a list, or another iterable, of what the model takes; but this is a "
            f"{type(batches).__name__}. For one batch, say calibration=[batch]"
        )
    if not (runs := [_Run(model, batch, number) for number, batch in enumerate(batches)]):
        raise ArgumentError("`calibration` has no batches")
    layers = {name: model.get_submodule(name) for name in names}
    if absent := [name for name, layer in layers.items() if matrix_of(layer).is_meta]:
        raise ArgumentError(f"`{absent[0]}` is on the `meta` device, so it cannot be calibrated")
    if not layers:
        return {}
    calibration = _Calibration(layers, scheme)
    with contextlib.ExitStack() as stack:
        # A model may enter this mode, and its batches then need not leave it in order.
        stack.enter_context(torch.inference_mode(torch.is_inference_mode_enabled()))
        stack.enter_context(torch.no_grad())
        _prepare(model, stack)
        for name, layer in layers.items():
            layer.forward = partial(calibration.forward, name)
            stack.callback(delattr, layer, "forward")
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
