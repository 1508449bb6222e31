"""The base of all extractors, which makes each a scikit-learn transformer over recordings."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from emovote.audio.clip import Clip, Source
from emovote.audio.segmentation.reader import load_speech
from emovote.core.contracts import validate_estimator_options

_BATCH_SIZE = 64


class BaseExtractor(TransformerMixin, BaseEstimator):
    """The base class of feature extractors. A subclass implements `extract`.

    Attributes
    ----------
    version : int
        Part of the cache key. Increment it whenever the output changes.
    gives : {"vectors", "frames"}
        Whether `extract` returns one vector or a sequence of frames.
    """

    version = 1
    gives = "vectors"

    def extract(self, samples: np.ndarray) -> np.ndarray:
        """Compute the features of one speech segment.

        Parameters
        ----------
        samples : ndarray of shape (sample_count,), float32
            Mono audio at 16 kHz.

        Returns
        -------
        ndarray of shape (n_features,) or (n_frames, n_features)
        """
        raise NotImplementedError

    def extract_batch(self, utterances: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self.extract(samples) for samples in utterances]

    def fit(self, X: Any = None, y: Any = None) -> Self:
        validate_estimator_options(self)
        return self

    def transform(self, X: Iterable[Source | Clip]) -> Any:
        """Extract the features of each recording's speech.

        Parameters
        ----------
        X : iterable of path, (samples, sampling_rate) or Clip

        Returns
        -------
        ndarray of shape (n_recordings, n_features), or list of ndarray of shape (n_frames, n_features)
            A list if the extractor gives frames.
        """
        validate_estimator_options(self)
        recordings, features = map(load_speech, X), []
        while batch := list(islice(recordings, _BATCH_SIZE)):
            features += self.extract_batch(batch)
        return features if self.gives == "frames" else np.stack(features)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.two_d_array, tags.input_tags.string = False, False, True
        return tags
