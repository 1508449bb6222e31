"""The wav2vec 2.0 encoder (Baevski et al., 2020), which includes XLS-R and MMS. It runs layer by layer."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from emovote.features.encoders.base import Network, TransformersFamily

_DEFAULT_KERNELS, _DEFAULT_STRIDES = (10, 3, 3, 3, 3, 2, 2), (5, 2, 2, 2, 2, 2, 2)


class Wav2Vec2(TransformersFamily):
    layer_count_key = "num_hidden_layers"
    weight_prefixes = ("wav2vec2.",)
    attention_implementation = "sdpa"
    frame_multiple = 8
    """Clips are padded to a multiple of this frame count, so that clips of similar length share a batch."""

    def load_network(self, layer_count: int, precision: str, torch_device: str | None) -> Network:
        from emovote.features.encoders.torch_backend import TransformersNetwork

        assert torch_device is not None
        return TransformersNetwork(self, layer_count, precision, torch_device)

    def build_model(self, layer_count: int) -> Any:
        import transformers

        config = transformers.CONFIG_MAPPING[self.config["model_type"]].from_dict(dict(self.config))
        config.num_hidden_layers, config._attn_implementation = layer_count, self.attention_implementation
        config.mask_time_prob = config.mask_feature_prob = 0  # checkpoints may lack the training-only mask vector
        return transformers.MODEL_MAPPING[type(config)](config)

    def count_padded_frames(self, samples: np.ndarray) -> int:
        kernels = self.config.get("conv_kernel", _DEFAULT_KERNELS)
        frame_count = len(samples)
        for kernel, stride in zip(kernels, self.config.get("conv_stride", _DEFAULT_STRIDES), strict=True):
            frame_count = (frame_count - kernel) // stride + 1
        return math.ceil(frame_count / self.frame_multiple) * self.frame_multiple

    def embed_waveform(self, model: Any, waveform: Any) -> Any:
        frames = self.project_features(model, model.feature_extractor(waveform).mT)
        frames = frames + model.encoder.pos_conv_embed(frames)
        return frames if model.config.do_stable_layer_norm else model.encoder.layer_norm(frames)

    def project_features(self, model: Any, features: Any) -> Any:
        """Project the convolutional `features` to the width of the transformer."""
        projected, _ = model.feature_projection(features)
        return projected

    def iterate_layers(self, model: Any, hidden: Any, mask: Any) -> Iterator[Any]:
        for layer in model.encoder.layers:
            hidden = layer(hidden.float(), attention_mask=mask)
            yield hidden

    def list_output_projections(self, model: Any) -> list[Any]:
        return [layer.feed_forward.output_dense for layer in model.encoder.layers]
