"""Whisper's encoder (Radford et al., 2022), defined once for ONNX Runtime and for torch.

Whisper was trained on 30 s windows, and its layers depend on the silent padding. Padding frames differ only in their
position embedding. So a few proxy frames, spread over the padded positions, replace them all, and an attention bias
gives each proxy the weight of the frames that it replaces.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from emovote.audio.clip import SAMPLING_RATE
from emovote.core.errors import EmovoteError
from emovote.features.encoders.base import (
    DCT_WEIGHTS,
    MEAN_WEIGHTS,
    Checkpoint,
    GraphFamily,
    Network,
    Operations,
    Weights,
    compute_pooling_weights,
    pool_layer,
)

_FRAME_SAMPLES = 320
_FFT_SAMPLES, _HOP_SAMPLES = 400, 160
_MIN_POSITIONS, _MAX_POSITIONS = 50, 1500  # 1 s and 30 s
_FRAME_MULTIPLE = 8
_PROXY_FRAME_COUNT = 24


class Whisper(GraphFamily):
    layer_count_key = "encoder_layers"
    required_keys = ("encoder_attention_heads", "num_mel_bins")
    weight_prefixes = ("model.", "encoder.")
    input_types: ClassVar[dict[str, type]] = {
        "log_mel": np.float32,
        "frames": np.int64,
        "positions": np.int64,
        "bias": np.float32,
        MEAN_WEIGHTS: np.float32,
        DCT_WEIGHTS: np.float32,
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.head_count, self._band_count = self.config["encoder_attention_heads"], self.config["num_mel_bins"]
        position_count = self.config.get("max_source_positions", _MAX_POSITIONS)
        if not isinstance(position_count, int) or position_count < _MIN_POSITIONS:
            raise EmovoteError(
                f"{checkpoint.name}: 'max_source_positions' in config.json must be an integer of at least "
                f"{_MIN_POSITIONS}; got {position_count!r}."
            )
        self._position_count = min(position_count, _MAX_POSITIONS)
        self.graph_settings = (self.head_count, self._band_count)
        if self._position_count != _MAX_POSITIONS:
            self.graph_settings += (self._position_count,)

    @property
    def max_window_samples(self) -> int:
        """At least a third of the positions remain padding: 20 s of audio in the standard 30 s."""
        return self._position_count * 2 // 3 * _FRAME_SAMPLES

    def load_network(self, layer_count: int, precision: str, torch_device: str | None) -> Network:
        if torch_device is None:
            from emovote.features.encoders.onnx_backend import OnnxNetwork

            return OnnxNetwork(self, layer_count, int8=precision == "int8")
        from emovote.features.encoders.torch_backend import TorchGraphNetwork

        return TorchGraphNetwork(self, layer_count, precision, torch_device)

    def load_weights(self, layer_count: int) -> Weights:
        weights = super().load_weights(layer_count)
        width, band_count, _ = weights["conv1.weight"].shape
        position_count = len(weights["embed_positions.weight"])
        if band_count != self._band_count or width % self.head_count or position_count < self._position_count:
            raise weights.build_mismatch_error(
                f"they have {band_count} mel bins, a width of {width} and {position_count} positions"
            )
        return weights

    def count_padded_frames(self, samples: np.ndarray) -> int:
        return math.ceil(len(samples) / (_FRAME_SAMPLES * _FRAME_MULTIPLE)) * _FRAME_MULTIPLE

    def build_inputs(self, clips: list[np.ndarray]) -> dict[str, np.ndarray]:
        frame_count = self.count_padded_frames(clips[0])
        frames_per_proxy = (self._position_count - frame_count) / _PROXY_FRAME_COUNT
        proxy_positions = (frame_count + frames_per_proxy * (np.arange(_PROXY_FRAME_COUNT) + 0.5)).astype(np.int64)
        silent_frame = frame_count + 2  # its receptive field includes neither the clip nor the edge
        sample_count = (silent_frame + 2) * _FRAME_SAMPLES
        proxy_bias = np.full(_PROXY_FRAME_COUNT, math.log(frames_per_proxy))
        unpadded_counts = [math.ceil(len(samples) / _FRAME_SAMPLES) for samples in clips]
        return {
            "log_mel": np.stack([compute_log_mel(samples, sample_count, self._band_count) for samples in clips]),
            "frames": np.r_[np.arange(frame_count, dtype=np.int64), np.full(_PROXY_FRAME_COUNT, silent_frame)],
            "positions": np.r_[np.arange(frame_count, dtype=np.int64), proxy_positions],
            "bias": np.r_[np.zeros(frame_count), proxy_bias].astype(np.float32),
            **compute_pooling_weights(unpadded_counts, frame_count + _PROXY_FRAME_COUNT),
        }

    def run_layers(self, operations: Operations, inputs: Mapping[str, Any], layer_count: int) -> dict[str, Any]:
        hidden = _embed_frames(operations, inputs)
        statistics: dict[str, Any] = {}
        for index in range(layer_count):
            name = f"layers.{index}"
            hidden = operations.add_tensors(hidden, _apply_self_attention(operations, hidden, inputs["bias"], name))
            normalized = operations.apply_layer_norm(hidden, f"{name}.final_layer_norm")
            activations = operations.apply_gelu(operations.apply_linear(normalized, f"{name}.fc1"))
            hidden = operations.add_tensors(hidden, operations.apply_linear_to_activations(activations, f"{name}.fc2"))
            statistics |= pool_layer(operations, index + 1, hidden, activations, inputs)
        return statistics


def _embed_frames(operations: Operations, inputs: Mapping[str, Any]) -> Any:
    frames = operations.apply_gelu(operations.apply_convolution(inputs["log_mel"], "conv1", stride=1))
    frames = operations.apply_gelu(operations.apply_convolution(frames, "conv2", stride=2))
    positions = operations.gather_embeddings(inputs["positions"], "embed_positions")
    return operations.add_tensors(operations.gather_frames(frames, inputs["frames"]), positions)


def _apply_self_attention(operations: Operations, hidden: Any, bias: Any, name: str) -> Any:
    normalized = operations.apply_layer_norm(hidden, f"{name}.self_attn_layer_norm")
    queries, keys, values = (operations.apply_linear(normalized, f"{name}.self_attn.{role}_proj") for role in "qkv")
    context = operations.apply_attention(queries, keys, values, bias)
    return operations.apply_linear(context, f"{name}.self_attn.out_proj")


def compute_log_mel(samples: np.ndarray, sample_count: int, band_count: int) -> np.ndarray:
    """Return Whisper's log-mel spectrogram, of shape (time, bands), of `samples` zero-padded to `sample_count`."""
    padded = np.pad(np.pad(samples, (0, sample_count - len(samples))), _FFT_SAMPLES // 2, "reflect")
    window = np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)
    spectra = np.fft.rfft(sliding_window_view(padded, _FFT_SAMPLES)[::_HOP_SAMPLES][:-1] * window)
    power = _build_mel_filter_bank(band_count)(np.square(spectra.real) + np.square(spectra.imag))
    levels = np.log10(np.maximum(power, 1e-10), dtype=np.float32)
    return (np.maximum(levels, levels.max() - 8) + 4) / 4


@cache
def _build_mel_filter_bank(band_count: int) -> Callable[[np.ndarray], np.ndarray]:
    """Slaney's triangles of equal area, whose spacing is linear up to 1 kHz (15 mels) and logarithmic above."""
    from scipy.sparse import csr_array

    log_step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLING_RATE / 2000) / log_step, band_count + 2)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    bins_hz = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLING_RATE)
    filters = [np.interp(bins_hz, edges, [0, 2 / np.ptp(edges), 0]) for edges in sliding_window_view(edges_hz, 3)]
    bank = csr_array(np.array(filters, np.float32))  # a dense product would start BLAS threads
    return lambda power: (bank @ power.T).T
