"""The probabilistic neural network (Specht 1990), and the general regression network (Specht 1991)."""

import math

import numpy as np
from sklearn.preprocessing import normalize

from emovote.classifiers.base import EncodedTargets, KernelClassifier, KernelRegressor, build_fold_masks
from emovote.classifiers.kernel.base import BaseKernelModel, compute_squared_distances
from emovote.classifiers.kernel.solvers import BLOCK_ROWS
from emovote.core.contracts import Count, Positive
from emovote.core.probability import score_uar

_GAMMAS = (2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_MAX_TUNING_ROWS = 2048
_MASKED_DISTANCE = 1e4  # the distance that masks a pattern


class _BaseParzen(BaseKernelModel):
    """Parzen windows exp(-gamma d² / D²) around the training rows, where D² is their mean squared distance."""

    def __init__(
        self,
        *,
        gamma: Positive | None = None,
        unit_length: bool = False,
        max_centers: Count = 2048,
        random_state: int | None = 0,
    ) -> None:
        self.gamma = gamma  # type: ignore[assignment]
        self.unit_length = unit_length
        self.max_centers = max_centers
        self.random_state = random_state

    def _store_pattern_targets(self, targets: EncodedTargets, pattern_of_row: np.ndarray) -> None:
        """Store each pattern's label or target values."""
        raise NotImplementedError

    def _score_by_gamma(self, distances: np.ndarray, gammas: tuple[float, ...]) -> np.ndarray:
        """Gammas x rows x outputs. `distances` may be overwritten."""
        raise NotImplementedError

    def _evaluate_gammas(self, scores: np.ndarray, targets: EncodedTargets) -> np.ndarray:
        """Return the validation score of each gamma; higher is better."""
        raise NotImplementedError

    def _fit_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        self._select_centers(X, targets.labels, self.max_centers)
        pattern_of_row = (
            np.arange(len(X)) if len(self.centers_) == len(X) else self._condense_patterns(X, targets.labels, folds)
        )
        self.center_counts_ = np.bincount(pattern_of_row).astype(np.float32)
        self._store_pattern_targets(targets, pattern_of_row)
        pattern_folds = _select_by_pattern(folds, pattern_of_row)

        def score_out_of_fold(rows: np.ndarray, gammas: tuple[float, ...]) -> np.ndarray:
            distances = self._compute_distances(X[rows])
            distances[folds[rows, None] == pattern_folds] = _MASKED_DISTANCE
            return self._score_by_gamma(distances, gammas)

        gammas = _GAMMAS if self.gamma is None else (self.gamma,)
        tuning_rows = np.random.default_rng(self.random_state).permutation(len(X))[:_MAX_TUNING_ROWS]
        gamma_scores = self._evaluate_gammas(
            score_out_of_fold(tuning_rows, gammas),
            EncodedTargets(targets.values[tuning_rows], targets.labels[tuning_rows]),
        )
        self.gamma_ = gammas[gamma_scores.argmax()]
        blocks = np.array_split(np.arange(len(X)), math.ceil(len(X) / BLOCK_ROWS))
        return np.concatenate([score_out_of_fold(rows, (self.gamma_,))[0] for rows in blocks])

    def _condense_patterns(self, X: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Make each pattern the mean of the rows nearest to a sampled one, and return each row's pattern.

        Rows of different classes or folds never share a pattern. All classes are thinned alike, since a mean lies
        nearer to everything than a single row does.
        """
        shuffled = np.random.default_rng(self.random_state).permutation(len(X))
        cells = np.unique(folds, return_inverse=True)[1] * (labels.max() + 1) + labels
        pattern_of_row = np.empty(len(X), int)
        patterns: list[np.ndarray] = []
        for in_cell in build_fold_masks(cells[shuffled]):
            members = shuffled[in_cell]
            rows = self._normalize_rows(self._scale_input(X[members]))
            count = max(1, self.max_centers * len(members) // len(X))
            nearest = compute_squared_distances(rows, rows[:count]).argmin(1)
            nearest[:count] = np.arange(count)  # even among identical rows, no pattern is left empty
            pattern_of_row[members] = len(patterns) + nearest
            patterns.extend(_average_by_pattern(rows, nearest))
        self.centers_ = np.array(patterns)
        return pattern_of_row

    def _normalize_rows(self, scaled: np.ndarray) -> np.ndarray:
        """Apply `unit_length`. With or without it, the mean squared distance between rows is 1."""
        return normalize(scaled) * 0.5**0.5 if self.unit_length else scaled

    def _compute_distances(self, X: np.ndarray) -> np.ndarray:
        centers = self.centers_.astype(X.dtype, copy=False)
        return compute_squared_distances(self._normalize_rows(self._scale_input(X)), self._normalize_rows(centers))

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        distances = np.minimum(self._compute_distances(X), _MASKED_DISTANCE / 2)
        return self._score_by_gamma(distances, (self.gamma_,))[0]


class PNNRegressor(_BaseParzen, KernelRegressor):
    """The general regression neural network: the kernel-weighted mean of the training targets.

    The parameters are those of `PNNClassifier`.
    """

    stored_attributes = (
        "target_mean_",
        "target_deviation_",
        "mean_",
        "scale_",
        "centers_",
        "center_counts_",
        "gamma_",
        "center_values_",
    )

    def _store_pattern_targets(self, targets: EncodedTargets, pattern_of_row: np.ndarray) -> None:
        self.center_values_ = _average_by_pattern(targets.values, pattern_of_row)

    def _score_by_gamma(self, distances: np.ndarray, gammas: tuple[float, ...]) -> np.ndarray:
        distances -= distances.min(1, keepdims=True)
        scores = []
        for gamma in gammas:
            weights = _compute_parzen_kernel(distances, gamma) * self.center_counts_
            scores.append(weights @ self.center_values_ / weights.sum(1, keepdims=True))
        return np.array(scores)

    def _evaluate_gammas(self, scores: np.ndarray, targets: EncodedTargets) -> np.ndarray:
        return -np.square(scores - targets.values).mean((1, 2))


class PNNClassifier(_BaseParzen, KernelClassifier):
    """The probabilistic neural network. A class's score is the log of the mean kernel value of its patterns.

    Parameters
    ----------
    gamma : float, optional
        The kernel is exp(-gamma d² / D²), where D² is the mean squared distance between training rows. By default,
        gamma is selected by cross-validation.
    unit_length : bool, default=False
        Whether to normalize centered rows to unit length, as Specht does. In high dimensions, patterns near the mean
        are otherwise close to every input.
    max_centers : int, default=2048
        With more training rows, the patterns are this many means of neighboring rows, weighted by their row counts.
    random_state : int or None, default=0
        The seed of center sampling and of the calibration folds.
    """

    stored_attributes = (
        "classes_",
        "mean_",
        "scale_",
        "centers_",
        "center_counts_",
        "gamma_",
        "center_labels_",
        "sharpness_",
    )
    _regressor_class = PNNRegressor

    def _store_pattern_targets(self, targets: EncodedTargets, pattern_of_row: np.ndarray) -> None:
        self.center_labels_ = _select_by_pattern(targets.labels, pattern_of_row)

    def _score_by_gamma(self, distances: np.ndarray, gammas: tuple[float, ...]) -> np.ndarray:
        """Log densities, relative to each row's likeliest class."""
        scores = np.empty((len(gammas), len(distances), len(self.classes_)))
        for label in range(len(self.classes_)):
            in_class = self.center_labels_ == label
            class_distances, counts = distances[:, in_class], self.center_counts_[in_class]
            rows_present = np.maximum((class_distances < _MASKED_DISTANCE) @ counts, 1)
            nearest = class_distances.min(1)
            class_distances -= nearest[:, None]
            for index, gamma in enumerate(gammas):
                density = _compute_parzen_kernel(class_distances, gamma) @ counts / rows_present
                scores[index, :, label] = np.log(density) - gamma * nearest
        # A class with no pattern left is merely very unlikely, or it would dominate the calibration.
        return np.maximum(scores - scores.max(2, keepdims=True), -50)

    def _evaluate_gammas(self, scores: np.ndarray, targets: EncodedTargets) -> np.ndarray:
        return score_uar(targets.labels, scores.argmax(2))


def _compute_parzen_kernel(distances: np.ndarray, gamma: float) -> np.ndarray:
    """Evaluate the kernel. The floor avoids denormal numbers, which are slow."""
    return np.exp(np.maximum(-gamma * distances, -60))


def _select_by_pattern(values: np.ndarray, pattern_of_row: np.ndarray) -> np.ndarray:
    """Return one value per pattern, for `values` that are equal among the rows of a pattern."""
    _, first_rows = np.unique(pattern_of_row, return_index=True)
    return values[first_rows]


def _average_by_pattern(rows: np.ndarray, pattern_of_row: np.ndarray) -> np.ndarray:
    counts = np.bincount(pattern_of_row).astype(rows.dtype)
    sums = np.zeros((len(counts), rows.shape[1]), rows.dtype)
    np.add.at(sums, pattern_of_row, rows)
    return sums / counts[:, None]
