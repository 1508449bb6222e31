"""Encoders in torch, on batches of clips with the same padded length."""

import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from torch.nn import functional

from emovote.core.runtime.device import has_native_bfloat16, resolve_device
from emovote.features.encoders.base import (
    MEAN_WEIGHTS,
    EncoderFamily,
    GraphFamily,
    TransformersFamily,
    compute_pooling_weights,
    pool_layer,
    quantize_weight,
)

_BATCH_FRAMES = {"cpu": 1536, "mps": 4096, "cuda": 32768}


class TorchNetwork(ABC):
    """Batching and pooling. On hardware without bfloat16, that precision falls back to float32."""

    def __init__(self, family: EncoderFamily, precision: str, device: str) -> None:
        self._count_padded_frames = family.count_padded_frames
        self._device = resolve_device(device)
        self._uses_bfloat16 = precision == "bfloat16" and has_native_bfloat16(self._device)
        self._linear_dtype = torch.bfloat16 if self._uses_bfloat16 else torch.float32

    @abstractmethod
    def _encode_batch(self, clips: list[np.ndarray]) -> dict[str, Tensor]:
        """Return each layer's statistics over time by name, for clips with the same padded frame count."""

    @torch.inference_mode()
    def pool_clips(self, clips: Sequence[np.ndarray], statistics: Sequence[str]) -> np.ndarray:
        batches, rows = self._group_batches(clips), []
        for batch in batches:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
                encoded = self._encode_batch([clips[index] for index in batch])
            rows.append(torch.cat([encoded[name].flatten(1) for name in statistics], 1))
        return torch.cat(rows).cpu().numpy()[np.argsort(np.concatenate(batches))]

    def _group_batches(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        indices_by_length, batches = defaultdict(list), []
        for index, samples in enumerate(clips):
            indices_by_length[self._count_padded_frames(samples)].append(index)
        for length, indices in indices_by_length.items():
            batch_count = math.ceil(len(indices) * length / _BATCH_FRAMES[self._device.type])
            batches += np.array_split(indices, min(batch_count, len(indices)))
        return batches

    def _copy_to_device(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}

    def compute_mean(self, values: Tensor, weights: Tensor) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            return weights @ values.float()

    def compute_deviation(self, values: Tensor, weights: Tensor) -> Tensor:
        return self.compute_mean((values - self.compute_mean(values, weights)).square(), weights).sqrt()


class TransformersNetwork(TorchNetwork):
    """Runs the modules of a transformers model."""

    def __init__(self, family: TransformersFamily, layer_count: int, precision: str, device: str) -> None:
        super().__init__(family, precision, device)
        self._family, self._hook_lock = family, threading.Lock()
        weights, state = family.load_weights(layer_count), {}
        try:
            with torch.device("meta"):
                self._model = family.build_model(layer_count).eval()
        except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
            raise weights.build_mismatch_error(" ".join(str(error).split()).rstrip(".")) from None
        for name, parameter in self._model.state_dict().items():
            is_linear = isinstance(self._model.get_submodule(name.rpartition(".")[0]), nn.Linear)
            dtype = self._linear_dtype if is_linear else torch.float32
            state[name] = torch.tensor(weights[name], dtype=dtype, device=self._device)
            if state[name].shape != parameter.shape:
                shapes = tuple(state[name].shape), tuple(parameter.shape)
                raise weights.build_mismatch_error(f"'{name}' has the shape {shapes[0]}, expected {shapes[1]}")
        self._model.load_state_dict(state, assign=True)

    def _encode_batch(self, clips: list[np.ndarray]) -> dict[str, Tensor]:
        hidden, weights = self._embed_clips(clips)
        mask = weights[MEAN_WEIGHTS][:, None] > 0
        activations: list[Tensor] = []
        statistics: dict[str, Tensor] = {}
        # The hooks are on a shared model, so they would also capture another thread's activations.
        with self._hook_lock, ExitStack() as hooks:
            for module in self._family.list_output_projections(self._model):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0])))
            for layer, output in enumerate(self._family.iterate_layers(self._model, hidden, mask), 1):
                statistics |= pool_layer(self, layer, output, activations.pop(), weights)
        return statistics

    def _embed_clips(self, clips: list[np.ndarray]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the first layer's input, of shape (clips, frames, width), and the pooling weights."""
        length = self._count_padded_frames(clips[0])
        # Clips are embedded separately, since a group norm in the front end would include any padding.
        waveforms = (torch.tensor(samples, device=self._device)[None] for samples in clips)
        embedded = [self._family.embed_waveform(self._model, waveform)[0] for waveform in waveforms]
        padded = torch.stack([functional.pad(frames, (0, 0, 0, length - len(frames))) for frames in embedded])
        return padded, self._copy_to_device(compute_pooling_weights([len(frames) for frames in embedded], length))


class TorchGraphNetwork(TorchNetwork):
    """Implements `Operations`. In int8, the weights are quantized as for ONNX Runtime and the arithmetic is float32."""

    def __init__(self, family: GraphFamily, layer_count: int, precision: str, device: str) -> None:
        super().__init__(family, precision, device)
        self._family, self._layer_count, self._int8 = family, layer_count, precision == "int8"
        self._weights = family.load_weights(layer_count)
        self._parameters: dict[str, tuple[Tensor, Tensor | None]] = {}

    def _encode_batch(self, clips: list[np.ndarray]) -> dict[str, Tensor]:
        return self._family.run_layers(self, self._copy_to_device(self._family.build_inputs(clips)), self._layer_count)

    def apply_convolution(self, values: Tensor, name: str, *, stride: int) -> Tensor:
        return functional.conv1d(values.mT, *self._load_parameters(name), stride=stride, padding=1).mT

    def apply_linear(self, values: Tensor, name: str) -> Tensor:
        return functional.linear(values, *self._load_parameters(name, is_linear=True))

    apply_linear_to_activations = apply_linear

    def apply_layer_norm(self, values: Tensor, name: str) -> Tensor:
        return functional.layer_norm(values, values.shape[-1:], *self._load_parameters(name))

    def apply_gelu(self, values: Tensor) -> Tensor:
        return functional.gelu(values)

    def apply_attention(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        shape = (self._family.head_count, -1)
        queries, keys, values = (tensor.unflatten(2, shape).transpose(1, 2) for tensor in (queries, keys, values))
        context = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=bias.view(1, 1, 1, -1))
        return context.transpose(1, 2).flatten(2)

    def gather_embeddings(self, indices: Tensor, name: str) -> Tensor:
        return self._load_parameters(name)[0][indices]

    def gather_frames(self, values: Tensor, indices: Tensor) -> Tensor:
        return values[:, indices]

    def add_tensors(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def _load_parameters(self, name: str, *, is_linear: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias of the module `name`, which are copied to the device on first use."""
        if name not in self._parameters:
            weight, bias = self._weights[f"{name}.weight"], None
            if is_linear and self._int8:
                quantized, scales = quantize_weight(weight)
                weight = quantized * scales[:, None]
            dtype = self._linear_dtype if is_linear else torch.float32
            if f"{name}.bias" in self._weights:
                bias = torch.tensor(self._weights[f"{name}.bias"], dtype=dtype, device=self._device)
            self._parameters[name] = torch.tensor(weight, dtype=dtype, device=self._device), bias
        return self._parameters[name]
