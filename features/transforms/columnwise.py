"""Column-wise transforms of feature vectors that may have missing values: standardization and column selection."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from emovote.core.contracts import Count, Positive, validate_estimator_options
from emovote.core.errors import EmovoteError


class VectorTransform(TransformerMixin, BaseEstimator):
    """Accepts float32 or float64 matrices that may hold NaN, and preserves their dtype."""

    def _validate_input(self, X: Any, *, fitting: bool) -> np.ndarray:
        """Also check the options if `fitting`, and otherwise that the transform was fitted to as many columns."""
        if fitting:
            validate_estimator_options(self)
        else:
            check_is_fitted(self)
        return validate_data(self, X, reset=fitting, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


_BLOCK_VALUES = 1 << 20


class ZScore(OneToOneFeatureMixin, VectorTransform):
    """Standardize each column, impute NaN with the training mean, and clip outliers.

    Parameters
    ----------
    limit : float, default=5.0
        The largest absolute z-score.
    """

    stored_attributes = ("mean_", "scale_")

    def __init__(self, *, limit: Positive = 5.0) -> None:
        self.limit = limit

    def fit(self, X: Any, y: Any = None) -> Self:
        X = self._validate_input(X, fitting=True)
        blocks = np.array_split(X, math.ceil(X.size / _BLOCK_VALUES))
        counts = np.maximum(sum((~np.isnan(block)).sum(0) for block in blocks), 1)
        self.mean_ = (sum(_sum_ignoring_nan(block) for block in blocks) / counts).astype(X.dtype)
        deviation = np.sqrt(sum(_sum_ignoring_nan(np.square(block - self.mean_)) for block in blocks) / counts)
        # A column that is constant but for rounding carries nothing.
        self.scale_ = np.where(deviation > 1e-6 * np.abs(self.mean_), deviation, 1).astype(X.dtype)
        return self

    def transform(self, X: Any) -> np.ndarray:
        X = self._validate_input(X, fitting=False)
        scores = np.subtract(X, self.mean_, dtype=X.dtype)
        scores /= self.scale_
        scores[np.isnan(scores)] = 0
        return scores.clip(-self.limit, self.limit, out=scores)


def _sum_ignoring_nan(block: np.ndarray) -> np.ndarray:
    total = block.sum(0, dtype=float)
    has_nan = np.isnan(total)  # nansum copies, so it gets only the columns that need it
    total[has_nan] = np.nansum(block[:, has_nan], 0, dtype=float)
    return total


class Part(VectorTransform):
    """Select one of several equal blocks of columns, so that recognizers can share one extractor's output.

    Parameters
    ----------
    number : int, default=1
        The block to keep, counted from 1.
    of : int, default=1
        The number of blocks.
    """

    stored_attributes: tuple[str, ...] = ()

    def __init__(self, *, number: Count = 1, of: Count = 1) -> None:
        self.number = number
        self.of = of

    def fit(self, X: Any, y: Any = None) -> Self:
        column_count = self._validate_input(X, fitting=True).shape[1]
        if self.number > self.of:
            raise EmovoteError(f"part.number must be between 1 and part.of ({self.of}); got {self.number}.")
        if column_count % self.of:
            raise EmovoteError(f"{column_count} features cannot be cut into {self.of} equal parts.")
        return self

    def transform(self, X: Any) -> np.ndarray:
        return np.hsplit(self._validate_input(X, fitting=False), self.of)[self.number - 1]
