"""The last stage of a recognizer: optional feature selection, then an estimator that gives one vote per row."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from inspect import signature
from typing import Any, Self

import numpy as np

from emovote.core.storage.state import State

# Each training row's `groups` and, optionally, `speakers`. An estimator's `fit` receives the ones that it declares.
Grouping = Mapping[str, np.ndarray]

# The residual of a nearly collinear feature is mostly noise. This ridge term keeps its selection score low.
_SHRINKAGE = 0.1


class Voter(ABC):
    """An adapter from an estimator to the task's output columns.

    Parameters
    ----------
    estimator : object
        The unfitted classifier or regressor.
    output_count : int
        The number of classes or targets.
    max_features : int, optional
        The number of features to select in each fit. By default, all are used.

    Attributes
    ----------
    selected_columns : ndarray of shape (max_features,) or None
        The feature indices that the last fit selected.
    """

    def __init__(self, estimator: Any, output_count: int, max_features: int | None = None) -> None:
        self.estimator, self.output_count, self.max_features = estimator, output_count, max_features
        self.selected_columns: np.ndarray | None = None

    def fit(self, X: Any, y: np.ndarray, grouping: Grouping) -> Self:
        if self.max_features:
            self.selected_columns = _select_features(X, self._to_target_matrix(y), self.max_features)
        self._fit_estimator(self._select_columns(X), y, grouping)
        return self

    def can_fit_held_out(self, y: np.ndarray) -> bool:
        """Return whether `fit_held_out` applies. It does not with feature selection, which is repeated per fold."""
        return hasattr(self.estimator, "fit_held_out") and not self.max_features

    @abstractmethod
    def fit_held_out(self, X: Any, y: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
        """Fit to all rows, and return the out-of-fold votes that the estimator computes in the same pass."""

    def calibrate_votes(self, oof_votes: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Fit a correction for later predictions to the out-of-fold votes, and return those votes corrected."""
        return oof_votes

    def predict(self, X: Any) -> np.ndarray:
        """Return the votes, of shape (n_rows, output_count)."""
        return self._predict_votes(self._select_columns(X))

    @property
    def has_window_votes(self) -> bool:
        """Whether a row's vote is the fusion of `predict_windows` under the rule `estimator.voting`."""
        return False

    def predict_windows(self, X: Any) -> list[np.ndarray]:
        """Return each row's votes per window, of shape (n_windows, output_count)."""
        raise NotImplementedError

    def to_state(self) -> State:
        return {"kept": self.selected_columns}

    def load_state(self, state: State) -> Self:
        self.selected_columns = state["kept"]
        return self

    @abstractmethod
    def _fit_estimator(self, X: Any, y: np.ndarray, grouping: Grouping) -> None: ...

    @abstractmethod
    def _predict_votes(self, X: Any) -> np.ndarray: ...

    @abstractmethod
    def _to_target_matrix(self, y: np.ndarray) -> np.ndarray:
        """Return `y` with shape (n_rows, output_count), for feature selection."""

    def _select_columns(self, X: Any) -> Any:
        return X if self.selected_columns is None else X[:, self.selected_columns]


def filter_fit_params(estimator: Any, grouping: Grouping) -> dict[str, np.ndarray]:
    """Return the entries of `grouping` that are parameters of `estimator.fit`."""
    return {name: values for name, values in grouping.items() if name in signature(estimator.fit).parameters}


def _select_features(X: np.ndarray, Y: np.ndarray, count: int) -> np.ndarray:
    """Select `count` columns of `X` by forward selection for a least-squares fit of `Y`, in the order of selection."""
    X, Y = _standardize_columns(X), _standardize_columns(Y)
    count = min(count, X.shape[1])
    # Both refer to each feature's residual after projection onto the selected features.
    covariances, energies = X.T @ Y, np.square(X).sum(0)
    basis, selected = np.zeros((count, len(X))), np.zeros(count, int)
    for step in range(count):
        scores = np.square(covariances).sum(1) / (energies + _SHRINKAGE * len(X))
        scores[selected[:step]] = -np.inf
        selected[step] = scores.argmax()
        basis[step] = _compute_unit_residual(X[:, selected[step]], basis[:step])
        projections = basis[step] @ X
        covariances -= np.outer(projections, basis[step] @ Y)
        energies -= projections**2
    return selected


def _compute_unit_residual(feature: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the normalized component of `feature` that is orthogonal to `basis`, or zeros if there is none."""
    residual = feature - (basis @ feature) @ basis
    norm = np.linalg.norm(residual)
    return residual / norm if norm > 1e-6 else np.zeros_like(residual)


def _standardize_columns(X: np.ndarray) -> np.ndarray:
    """Return z-scores. Missing values and constant columns become 0."""
    values = np.ma.masked_invalid(np.asarray(X, float))
    is_variable = values.max(0) > values.min(0)
    return ((values - values.mean(0)) / values.std(0) * is_variable).filled(0)
