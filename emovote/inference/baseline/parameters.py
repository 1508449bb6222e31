"""The distribution of a model's class scores, from which a speaker baseline is estimated.

Each speaker, language and microphone shifts a model's scores about as much as an emotion does. The scores here are the
log odds of each emotion against neutral under equal priors, modelled per segment as

    scores = neutral_mean + speaker offset + class shift + noise.

The offset is Gaussian, so its estimate shrinks to 0 with little speech. The noise follows Student's t distribution, so
outliers have little weight. Its variance is larger for emotions and short segments, and has one factor per speaker.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

_MIN_PROBABILITY = 1e-8
# The noise variance is proportional to 1 + _NOISE_SECONDS / seconds, and has its nominal value at _NOMINAL_SECONDS.
_NOISE_SECONDS, _NOMINAL_SECONDS = 1.0, 2.5


@dataclass(frozen=True)
class BaselineParameters:
    """The score distribution of one model. With D = class_count - 1, the shapes are given per attribute.

    Attributes
    ----------
    neutral_index : the column of the neutral class.
    neutral_mean : (D,), the mean scores of neutral speech over speakers.
    whitening : (D, D), maps centred scores to coordinates in which neutral noise has the identity covariance and the
        offset has a diagonal one. The next four attributes use these coordinates.
    offset_variances : (D,), the variance of the offset between speakers.
    class_shifts : (class_count, D), each class's mean minus the same speaker's neutral mean.
    emotion_variance : the noise variance of the classes other than neutral.
    coefficients, intercepts : (D, class_count) and (class_count,), map corrected scores to log likelihoods.
    neutral_bias, reference_neutral_bias : the decision thresholds for an estimated and for a reference baseline. They
        are added to neutral's log likelihood if the prior is mostly neutral.
    """

    neutral_index: int
    neutral_mean: np.ndarray
    whitening: np.ndarray
    offset_variances: np.ndarray
    class_shifts: np.ndarray
    emotion_variance: float
    coefficients: np.ndarray
    intercepts: np.ndarray
    neutral_bias: float = 0.0
    reference_neutral_bias: float = 0.0

    @classmethod
    def create_default(cls, class_count: int, neutral_index: int) -> Self:
        """Return parameters for a model that stores none: equidistant classes, and the model's own calibration."""
        typical_log_odds, corrected_log_odds, noise_variance = 2.0, 1.5, 0.5
        score_count = class_count - 1
        to_log_likelihoods = np.delete(np.eye(class_count), neutral_index, axis=0)
        # All scores subtract neutral's log probability, so they share its noise.
        correlation = np.eye(score_count) + 1
        whitening = np.linalg.inv(np.linalg.cholesky(noise_variance * correlation)).T
        return cls(
            neutral_index=neutral_index,
            neutral_mean=np.full(score_count, -typical_log_odds),
            whitening=whitening,
            offset_variances=np.full(score_count, 2.0),
            class_shifts=typical_log_odds * to_log_likelihoods.T @ correlation @ whitening,
            emotion_variance=2.5,
            coefficients=np.linalg.solve(whitening, to_log_likelihoods),
            intercepts=-corrected_log_odds * to_log_likelihoods.sum(0),
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        arguments: dict[str, Any] = {
            name: np.array(value, float) if isinstance(value, list) else value for name, value in values.items()
        }
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON-serializable numbers and lists."""
        return {field.name: np.asarray(getattr(self, field.name)).tolist() for field in fields(self)}

    def matches_classes(self, class_count: int, neutral_index: int | None) -> bool:
        """Return whether the parameters are finite, and have the shapes and the neutral column of such a model."""
        if neutral_index != self.neutral_index:
            return False
        expected = self.create_default(class_count, self.neutral_index)
        return all(
            np.shape(value) == np.shape(vars(expected)[name]) and np.isfinite(value).all()
            for name, value in vars(self).items()
        )

    @property
    def is_neutral(self) -> np.ndarray:
        """A boolean mask over the classes."""
        return np.arange(len(self.intercepts)) == self.neutral_index

    @property
    def class_variances(self) -> np.ndarray:
        return np.where(self.is_neutral, 1.0, self.emotion_variance)

    def whiten_scores(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the centred scores in whitened coordinates, with shape (segment_count, D)."""
        return (compute_scores(probabilities, self.neutral_index) - self.neutral_mean) @ self.whitening


def compute_scores(probabilities: np.ndarray, neutral_index: int) -> np.ndarray:
    """Return the log odds of each other class against neutral."""
    log_probabilities = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    return np.delete(log_probabilities - log_probabilities[:, [neutral_index]], neutral_index, axis=1)


def compute_duration_variances(seconds: np.ndarray) -> np.ndarray:
    """Return the factor of the noise variance for segments of these durations."""
    return (1 + _NOISE_SECONDS / seconds) / (1 + _NOISE_SECONDS / _NOMINAL_SECONDS)
