"""The interfaces between encoder families and their runtimes, and the pooling over time that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from emovote.audio.clip import SAMPLING_RATE
from emovote.core.errors import EmovoteError

# The keys of `compute_pooling_weights`. They are also input names in the ONNX graphs that the store holds.
MEAN_WEIGHTS, DCT_WEIGHTS = "shares", "cosine"
# With an eighth bit, sums of products overflow on processors that have AVX2 but not VNNI.
_MAX_QUANTIZED_VALUE = 63
# Older checkpoints use these names for the two parameters of a weight norm.
_LEGACY_NAMES = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}


@dataclass(frozen=True)
class Checkpoint:
    """An encoder's configuration and weights.

    `checksum` is the SHA-256 of the weights as the hub shows it, joined by + for several files.
    `fetch_weights(layer_count)` returns verified files with the first `layer_count` layers, and `read_preprocessor()`
    returns the feature extractor's configuration, which may be empty. Both download what is missing.
    """

    name: str
    checksum: str
    revision: str | None
    config: dict[str, Any] = field(hash=False)
    fetch_weights: Callable[[int], tuple[Path, ...]] = field(compare=False)
    read_preprocessor: Callable[[], dict[str, Any]] = field(compare=False, default=dict)


class Network(Protocol):
    """An encoder that is loaded in a runtime."""

    def pool_clips(self, clips: Sequence[np.ndarray], statistics: Sequence[str]) -> np.ndarray:
        """Return one row per clip, which concatenates the named `statistics`, such as `mean3` for layer 3."""


class EncoderFamily(ABC):
    """An encoder architecture, bound to one checkpoint. Its module imports torch and transformers only in methods."""

    layer_count_key: ClassVar[str]
    """The key in config.json of the number of layers."""
    required_keys: ClassVar[tuple[str, ...]] = ()
    """The other keys in config.json that must hold positive integers."""
    weight_prefixes: ClassVar[tuple[str, ...]]
    """What the checkpoint of a model with a head or decoder prepends to the encoder's tensor names, in order."""
    torch_libraries: ClassVar[tuple[str, ...]] = ("torch",)
    """The distributions whose versions enter the cache key when the encoder runs in torch."""
    supports_onnx: ClassVar[bool] = False
    """Whether the encoder runs in ONNX Runtime, and so in int8 and without torch."""
    takes_waveform: ClassVar[bool] = False
    """Whether the input is the waveform, to which the preprocessor's `do_normalize` applies."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config

    @property
    def layer_count(self) -> int:
        return self.config[self.layer_count_key]

    @property
    def max_window_samples(self) -> int:
        """Longer audio is split into equal windows."""
        return 20 * SAMPLING_RATE

    @abstractmethod
    def load_network(self, layer_count: int, precision: str, torch_device: str | None) -> Network:
        """Load the first `layer_count` layers. A `torch_device` of None selects ONNX Runtime."""

    @abstractmethod
    def count_padded_frames(self, samples: np.ndarray) -> int:
        """Return a clip's frame count with padding. It depends on the clip alone, so batching changes no result."""

    def load_weights(self, layer_count: int) -> "Weights":
        return Weights(self.checkpoint.name, self.checkpoint.fetch_weights(layer_count), self.weight_prefixes)


class Pooling(Protocol):
    """`values` has the shape (clips, frames, width), and `weights` has the shape (clips, 1, frames)."""

    def compute_mean(self, values: Any, weights: Any) -> Any: ...

    def compute_deviation(self, values: Any, weights: Any) -> Any: ...


class Operations(Pooling, Protocol):
    """A runtime's tensor operations. `name` is a module of the checkpoint."""

    def apply_convolution(self, values: Any, name: str, *, stride: int) -> Any: ...

    def apply_linear(self, values: Any, name: str) -> Any: ...

    def apply_linear_to_activations(self, values: Any, name: str) -> Any:
        """Like `apply_linear`, for `values` that are rarely negative and have large outliers in a few frames."""

    def apply_layer_norm(self, values: Any, name: str) -> Any: ...

    def apply_gelu(self, values: Any) -> Any: ...

    def apply_attention(self, queries: Any, keys: Any, values: Any, bias: Any) -> Any: ...

    def gather_embeddings(self, indices: Any, name: str) -> Any: ...

    def gather_frames(self, values: Any, indices: Any) -> Any: ...

    def add_tensors(self, left: Any, right: Any) -> Any: ...


class GraphFamily(EncoderFamily):
    """A family that is written in `Operations`, so that one definition runs in ONNX Runtime and in torch."""

    supports_onnx = True
    input_types: ClassVar[dict[str, type]]
    """The numpy type of each array that `build_inputs` returns."""
    head_count: int
    graph_settings: tuple[int, ...]
    """The values from config.json that the graph depends on, for its cache key."""

    @abstractmethod
    def build_inputs(self, clips: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the inputs of `run_layers` for clips with the same padded frame count."""

    @abstractmethod
    def run_layers(self, operations: Operations, inputs: Mapping[str, Any], layer_count: int) -> dict[str, Any]:
        """Run the first `layer_count` layers, and return the result of `pool_layer` for each, merged."""


class Weights:
    """A checkpoint's encoder tensors by name, as float32. Each is read on access."""

    def __init__(self, checkpoint_name: str, files: Sequence[Path], prefixes: Sequence[str]) -> None:
        self._checkpoint_name = checkpoint_name
        self._locations: dict[str, tuple[Path, str]] = {}
        for file in files:
            with _open_safetensors(file) as tensors:
                keys = tensors.keys()
            self._locations |= {_normalize_tensor_name(key, prefixes): (file, key) for key in keys}

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise EmovoteError(f"{self._checkpoint_name}: the encoder's weights lack '{name}'.")
        file, key = self._locations[name]
        with _open_safetensors(file) as tensors:  # reopened per tensor, or every tensor read would stay resident
            return tensors.get_tensor(key).astype(np.float32, copy=False)

    def build_mismatch_error(self, detail: str) -> EmovoteError:
        return EmovoteError(f"{self._checkpoint_name}: its config.json does not fit the weights: {detail}.")


@contextmanager
def _open_safetensors(file: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401 - it registers bfloat16 with numpy
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as tensors:
            yield tensors
    except SafetensorError as error:
        raise EmovoteError(f"{file}: the encoder's weights are damaged ({error}).") from None


def _normalize_tensor_name(key: str, prefixes: Sequence[str]) -> str:
    for prefix in prefixes:
        key = key.removeprefix(prefix)
    module, separator, parameter = key.rpartition(".")
    return module + separator + _LEGACY_NAMES.get(parameter, parameter)


def quantize_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a linear layer's `weight` of shape (outputs, inputs) as int8, and the scale of each output."""
    scales = np.maximum(np.abs(weight).max(1), np.float32(1e-12)) / _MAX_QUANTIZED_VALUE
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def compute_pooling_weights(frame_counts: Sequence[int], padded_count: int) -> dict[str, np.ndarray]:
    """Return the frame weights of the mean and of the first DCT coefficient. They are 0 for padding."""
    frames, counts = np.arange(padded_count), np.array(frame_counts)[:, None, None]
    mean_weights = (frames < counts) / counts
    dct_weights = mean_weights * np.cos(np.pi * (frames + 0.5) / counts)
    return {MEAN_WEIGHTS: mean_weights.astype(np.float32), DCT_WEIGHTS: dct_weights.astype(np.float32)}


def pool_layer(
    pooling: Pooling, layer: int, hidden: Any, activations: Any, weights: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the statistics over time of a layer's output `hidden` and its feed-forward `activations`, by name."""
    return {
        f"neurons{layer}": pooling.compute_mean(activations, weights[MEAN_WEIGHTS]),
        f"mean{layer}": pooling.compute_mean(hidden, weights[MEAN_WEIGHTS]),
        f"deviation{layer}": pooling.compute_deviation(hidden, weights[MEAN_WEIGHTS]),
        f"course{layer}": pooling.compute_mean(hidden, weights[DCT_WEIGHTS]),
    }


class TransformersFamily(EncoderFamily):
    """A family that runs the modules of a transformers model on the waveform."""

    torch_libraries = ("torch", "transformers")
    takes_waveform = True

    @abstractmethod
    def build_model(self, layer_count: int) -> Any:
        """Return the model with `layer_count` layers. The runtime loads its weights."""

    @abstractmethod
    def embed_waveform(self, model: Any, waveform: Any) -> Any:
        """Return the first layer's input, of shape (1, frames, width), for a `waveform` of shape (1, samples)."""

    @abstractmethod
    def iterate_layers(self, model: Any, hidden: Any, mask: Any) -> Iterator[Any]:
        """Yield each layer's output. `mask` has the shape (clips, 1, 1, frames), and is false for padding."""

    @abstractmethod
    def list_output_projections(self, model: Any) -> list[Any]:
        """Return, for each layer, the module whose input is the feed-forward activations."""
