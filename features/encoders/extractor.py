"""A pretrained speech encoder as a feature extractor."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import MinLen

from emovote.audio.dsp.silence import normalize_level, trim_silence
from emovote.core.contracts import Count
from emovote.core.errors import EmovoteError, require_extra
from emovote.core.runtime.device import has_native_bfloat16, is_gpu_device, resolve_device
from emovote.features.base import BaseExtractor
from emovote.features.encoders.base import Checkpoint, EncoderFamily, Network
from emovote.features.encoders.registry import create_family, find_checkpoint


class Encoder(BaseExtractor):
    """Utterance embeddings from a pretrained Whisper, wav2vec 2.0, HuBERT or WavLM encoder.

    The outputs of the selected layers are pooled over time. Audio longer than 20 s is split into equal windows, whose
    embeddings are averaged.

    Parameters
    ----------
    model : str, default="openai/whisper-base"
        A model name on the Hugging Face Hub, or a directory with ``config.json`` and safetensors weights.
    layers : list of int, optional
        The layers to pool, counted from 1. The default is the middle half.
    neurons : bool, default=False
        Add the mean of each layer's feed-forward activations.
    deviations : bool, default=False
        Add the standard deviation over time of each layer's output.
    course : bool, default=False
        Add the first DCT coefficient over time of each layer's output.
    normalize : bool, optional
        Scale each waveform to zero mean and unit variance. The default is the checkpoint's ``do_normalize``, or True
        if it has none or `checksum` is set. Whisper ignores this parameter.
    precision : {"auto", "int8", "bfloat16", "float32"}, default="auto"
        "auto" is int8 in ONNX Runtime. In torch, it is bfloat16 if the hardware supports it, and otherwise float32.
    revision : str, optional
        A branch, tag or commit on the hub.
    checksum : str, optional
        The expected SHA-256 of the weights. Other weights are rejected.
    device : {"auto", "cpu", "cuda", "mps"}, default="auto"
        Where the encoder runs. Whisper uses ONNX Runtime on the CPU, and everything else uses torch.

    Notes
    -----
    ``transform`` returns a float32 array of shape (n_recordings, n_features). For each layer in ascending order, a row
    has the feed-forward means (feed-forward width), the output means and the standard deviations (model width each).
    The DCT coefficients of all layers (model width each) come last.

    Examples
    --------
    >>> from emovote.features import Encoder
    >>> Encoder(model="openai/whisper-tiny", layers=[2, 3]).transform(["call.wav"]).shape
    (1, 768)
    """

    exclusive = True

    def __init__(
        self,
        *,
        model: str = "openai/whisper-base",
        layers: Annotated[list[Count], MinLen(1)] | None = None,
        neurons: bool = False,
        deviations: bool = False,
        course: bool = False,
        normalize: bool | None = None,
        precision: Literal["auto", "int8", "bfloat16", "float32"] = "auto",
        revision: str | None = None,
        checksum: str | None = None,
        device: str = "auto",
    ) -> None:
        self.model = model
        self.layers = layers
        self.neurons = neurons
        self.deviations = deviations
        self.course = course
        self.normalize = normalize
        self.precision = precision
        self.revision = revision
        self.checksum = checksum
        self.device = device

    @property
    def libraries(self) -> tuple[str, ...]:
        """The distributions whose versions enter the cache key."""
        family = self._resolve_family()
        return family.torch_libraries if self._uses_torch(family) else ("onnxruntime",)

    def pinned_options(self) -> dict[str, Any]:
        """Download the weights, and return the resolved options that a run or model records.

        Returns
        -------
        dict
            ``checksum`` and ``precision``; ``revision`` for a hub model; ``normalize`` for a waveform encoder.
        """
        family = self._resolve_family()
        checkpoint = family.checkpoint
        checkpoint.fetch_weights(max(self._resolve_layers(family)))  # a failed download stops a run before it starts
        options: dict[str, Any] = {"checksum": checkpoint.checksum, "precision": self._resolve_precision(family)}
        if checkpoint.revision:
            options["revision"] = checkpoint.revision
        if family.takes_waveform:
            options["normalize"] = self._resolve_normalize(checkpoint)
        return options

    def extract(self, samples: np.ndarray) -> np.ndarray:
        """Compute the embedding of one utterance.

        Parameters
        ----------
        samples : ndarray of shape (n_samples,)
            Mono float32 audio at 16 kHz.

        Returns
        -------
        ndarray of shape (n_features,)
        """
        return self.extract_batch([samples])[0]

    def extract_batch(self, utterances: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Compute the embeddings of several utterances.

        Parameters
        ----------
        utterances : sequence of ndarray of shape (n_samples,)
            Mono float32 audio at 16 kHz, of any lengths.

        Returns
        -------
        list of ndarray of shape (n_features,)
        """
        family = self._resolve_family()
        layers = self._resolve_layers(family)
        torch_device = self.device if self._uses_torch(family) else None
        network = _load_network(family.checkpoint, max(layers), self._resolve_precision(family), torch_device)
        windows, boundaries = [], []
        for samples in utterances:
            trimmed = trim_silence(normalize_level(samples))
            windows += np.array_split(trimmed, math.ceil(len(trimmed) / family.max_window_samples))
            boundaries.append(len(windows))
        if family.takes_waveform and self._resolve_normalize(family.checkpoint):
            windows = [(window - window.mean()) / np.sqrt(window.var() + 1e-7) for window in windows]
        pooled = network.pool_clips(windows, self._list_statistics(layers))
        return [rows.mean(0) for rows in np.split(pooled, boundaries[:-1])]

    def _resolve_family(self) -> EncoderFamily:
        checkpoint = find_checkpoint(self.model, self.revision)
        if self.checksum not in (None, checkpoint.checksum):
            raise EmovoteError(
                f"{self.model}: its weights have the SHA-256 {checkpoint.checksum}, but {self.checksum} was recorded. "
                "Name a directory with the recorded weights (--encoder DIRECTORY for predict), "
                "or remove the recipe's checksum."
            )
        return create_family(checkpoint)

    def _resolve_layers(self, family: EncoderFamily) -> list[int]:
        count = family.layer_count
        layers = self.layers or range(count // 4 + 1, max(3 * count // 4, 1) + 1)
        if max(layers) > count:
            raise EmovoteError(f"{self.model}: the encoder has {count} layers, so there is no layer {max(layers)}.")
        return sorted(set(layers))

    def _resolve_normalize(self, checkpoint: Checkpoint) -> bool:
        if self.normalize is not None:
            return self.normalize
        if self.checksum is not None:
            return True  # runs and models up to 0.3.0 record only the checksum, and always normalized
        return bool(checkpoint.read_preprocessor().get("do_normalize", True))

    def _resolve_precision(self, family: EncoderFamily) -> str:
        if self.precision == "int8" and not family.supports_onnx:
            raise EmovoteError(f"{self.model}: only a Whisper encoder runs in int8. Use precision = 'auto'.")
        if self.precision != "auto":
            return self.precision
        if not self._uses_torch(family):
            return "int8"
        return "bfloat16" if has_native_bfloat16(resolve_device(self.device)) else "float32"

    def _uses_torch(self, family: EncoderFamily) -> bool:
        if not family.supports_onnx:
            require_extra("torch", f"A {family.config['model_type']} encoder")
            return True
        if self.precision == "int8" and self.device == "auto":
            return False  # importing torch to detect a GPU would take longer than most predictions
        return is_gpu_device(self.device)

    def _list_statistics(self, layers: Sequence[int]) -> list[str]:
        is_enabled = {"neurons": self.neurons, "mean": True, "deviation": self.deviations}
        statistics = [f"{name}{layer}" for layer in layers for name in is_enabled if is_enabled[name]]
        return statistics + [f"course{layer}" for layer in layers if self.course]


@lru_cache(maxsize=3)
def _load_network(checkpoint: Checkpoint, layer_count: int, precision: str, torch_device: str | None) -> Network:
    return create_family(checkpoint).load_network(layer_count, precision, torch_device)
