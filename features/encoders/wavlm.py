"""The WavLM encoder (Chen et al., 2022): wav2vec 2.0 with a gated relative position bias in its attention."""

from collections.abc import Iterator
from typing import Any

from emovote.features.encoders.wav2vec2 import Wav2Vec2


class WavLM(Wav2Vec2):
    weight_prefixes = ("wavlm.",)
    attention_implementation = "eager"
    frame_multiple = 1  # no padding: torch deprecates a boolean padding mask in combination with a position bias

    def iterate_layers(self, model: Any, hidden: Any, mask: Any) -> Iterator[Any]:
        position_bias = None  # the first layer computes it for all layers
        for layer in model.encoder.layers:
            hidden, position_bias = layer(hidden.float(), position_bias=position_bias)[:2]
            yield hidden
