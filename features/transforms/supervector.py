"""GMM supervectors: a universal background model (UBM), with its means adapted to each utterance."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from emovote.core.contracts import Count, Positive, validate_estimator_options
from emovote.core.errors import EmovoteError

_BLOCK_FRAMES = 2048  # a block's responsibilities then stay in the processor's cache
_VARIANCE_FLOOR = 1e-2
_MAX_SAMPLED_UTTERANCES = 2000


class Supervector(TransformerMixin, BaseEstimator):
    """Map a sequence of frames to a GMM supervector of `mixtures` x n_features values: 64 x 42 = 2688 for `MFCC`.

    A diagonal-covariance UBM is fitted by EM. With n the soft count of a mixture and f the sum of its frames, MAP
    adaptation shifts its mean by (f - n mean) / (n + relevance). The output is that shift times sqrt(weight) / sigma
    (Campbell, Sturim and Reynolds 2006).

    Parameters
    ----------
    mixtures : int, default=64
        The number of Gaussian components.
    relevance : float, default=16.0
        The relevance factor of MAP adaptation, in frames.
    subtract_mean : bool, default=False
        Whether to apply cepstral mean subtraction to each segment, which removes the channel's frequency response.
    max_frames : int, default=40000
        The number of frames sampled to fit the UBM.
    iterations : int, default=16
        The number of EM iterations.
    random_state : int or None, default=0
    """

    stored_attributes = ("center_", "scale_", "means_", "variances_", "weights_")
    takes = "frames"
    costly = True

    def __init__(
        self,
        *,
        mixtures: Count = 64,
        relevance: Positive = 16.0,
        subtract_mean: bool = False,
        max_frames: Count = 40_000,
        iterations: Count = 16,
        random_state: int | None = 0,
    ) -> None:
        self.mixtures = mixtures
        self.relevance = relevance
        self.subtract_mean = subtract_mean
        self.max_frames = max_frames
        self.iterations = iterations
        self.random_state = random_state

    def fit(self, X: Sequence[np.ndarray], y: Any = None) -> Self:
        validate_estimator_options(self)
        frames = self._sample_frames(X, np.random.default_rng(self.random_state))
        if len(frames) < self.mixtures:
            raise EmovoteError(f"{len(frames)} frames of training audio are too few for {self.mixtures} mixtures.")
        # Standardised frames keep float32 exact enough for variances.
        self.center_, self.scale_ = frames.mean(0), np.maximum(frames.std(0), 1e-6)
        moments = self._compute_moments(frames)
        self.means_ = moments[: self.mixtures, : frames.shape[1]].copy()
        self.variances_ = np.ones_like(self.means_)
        self.weights_ = np.full(self.mixtures, 1 / self.mixtures, np.float32)
        for remaining in reversed(range(self.iterations)):
            # Early steps need only a rough direction, so they see an eighth, a quarter or half of the frames.
            shrink = 2 ** min(3, (remaining + 2) // 3)
            frame_count = max(len(moments) // shrink, 64 * self.mixtures)
            self._update_parameters(
                self._accumulate_statistics(moments[:frame_count], self._compute_log_density_terms())
            )
        return self

    def transform(self, X: Sequence[np.ndarray]) -> np.ndarray:
        check_is_fitted(self)
        terms, width = self._compute_log_density_terms(), self.means_.shape[1]
        scale = np.sqrt(self.weights_[:, None] / self.variances_)
        supervectors = np.empty((len(X), self.means_.size), np.float32)
        for row, frames in enumerate(X):
            statistics = self._accumulate_statistics(self._compute_moments(self._prepare_frames(frames)), terms)
            sums, counts = statistics[:, :width], statistics[:, -1:]
            supervectors[row] = (scale * (sums - counts * self.means_) / (counts + self.relevance)).ravel()
        return supervectors

    def _prepare_frames(self, frames: np.ndarray) -> np.ndarray:
        frames = np.asarray(frames, np.float32)
        return frames - frames.mean(0) if self.subtract_mean else frames

    def _sample_frames(self, X: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Read one utterance at a time, so that the corpus's frames are never all in memory."""
        sampled_indices = np.sort(rng.permutation(len(X))[:_MAX_SAMPLED_UTTERANCES])
        quota = math.ceil(self.max_frames / len(sampled_indices))
        sampled = []
        for index in sampled_indices:
            frames = self._prepare_frames(X[index])
            sampled.append(frames[rng.permutation(len(frames))[:quota]])
        pooled = np.concatenate(sampled)
        return pooled[rng.permutation(len(pooled))[: self.max_frames]]

    def _compute_moments(self, frames: np.ndarray) -> np.ndarray:
        """[x, x², 1]: log densities are linear in these, so each half of an EM step is one matrix product."""
        standardized = (frames - self.center_) / self.scale_
        return np.hstack([standardized, np.square(standardized), np.ones((len(frames), 1), np.float32)])

    def _compute_log_density_terms(self) -> np.ndarray:
        """Each mixture's log density, as coefficients of the moments."""
        constant = np.log(self.weights_) - (np.log(self.variances_) + self.means_**2 / self.variances_).sum(1) / 2
        return np.hstack([self.means_ / self.variances_, -0.5 / self.variances_, constant[:, None]])

    @staticmethod
    def _accumulate_statistics(moments: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return the sufficient statistics: the moments, summed with each mixture's responsibilities (the E-step)."""
        statistics = np.zeros_like(terms)
        for start in range(0, len(moments), _BLOCK_FRAMES):
            block = moments[start : start + _BLOCK_FRAMES]
            responsibilities = terms @ block.T
            responsibilities -= responsibilities.max(0)
            # The floor keeps out denormal numbers, which slow matrix products down many times.
            np.exp(np.maximum(responsibilities, -30, out=responsibilities), out=responsibilities)
            responsibilities /= responsibilities.sum(0)
            statistics += responsibilities @ block
        return statistics

    def _update_parameters(self, statistics: np.ndarray) -> None:
        # One pseudo-frame of the overall distribution keeps an empty mixture defined.
        width, counts = self.means_.shape[1], statistics[:, -1:] + 1
        self.means_ = statistics[:, :width] / counts
        self.variances_ = np.maximum((statistics[:, width:-1] + 1) / counts - self.means_**2, _VARIANCE_FLOOR)
        self.weights_ = counts[:, 0] / counts.sum()
