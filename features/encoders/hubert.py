"""The HuBERT encoder (Hsu et al., 2021). It differs from wav2vec 2.0 only in its feature projection."""

from typing import Any

from emovote.features.encoders.wav2vec2 import Wav2Vec2


class Hubert(Wav2Vec2):
    weight_prefixes = ("hubert.",)

    def project_features(self, model: Any, features: Any) -> Any:
        return model.feature_projection(features)
