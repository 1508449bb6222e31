"""A regressor as a voter, with a calibration that is fitted to its out-of-fold predictions."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from emovote import classifiers
from emovote.core.folds import select_rows
from emovote.core.storage.state import State, get_state, set_state
from emovote.fusion.regression.concordance import fit_scales
from emovote.tasks.voter import Grouping, Voter, filter_fit_params

_MIN_TRAINING_ROWS = 2
_MIN_RESIDUAL_MODEL_ROWS = 50
_RESIDUAL_MODEL_FOLD_COUNT = 4


class _TargetGroup(NamedTuple):
    """A regressor fitted to the targets that are rated on the same rows."""

    regressor: Any
    target_indices: np.ndarray


@dataclass(frozen=True)
class RatingCalibrator:
    """Correct a regressor's votes with an affine map, a kernel ridge model of the residuals, and a second affine map.

    Least squares shrinks predictions toward the mean, and the affine maps restore the variance of the ratings. The
    residual models take the votes of all targets, so they capture dependencies: valence, for example, is extreme only
    where arousal is high.

    Attributes
    ----------
    input_affine, output_affine : ndarray of shape (2, n_targets)
        Slopes and offsets.
    rating_moments : ndarray of shape (2, n_targets)
        The means and standard deviations of the ratings.
    residual_models : list of regressor or None
        One per target; None for a target with fewer than 50 ratings.
    """

    input_affine: np.ndarray
    rating_moments: np.ndarray
    residual_models: list[Any]
    output_affine: np.ndarray

    @classmethod
    def fit(cls, oof_votes: np.ndarray, y: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the calibrator and the corrected `oof_votes`, whose residual corrections are out-of-fold too."""
        input_affine = fit_scales(oof_votes, y)
        votes = _apply_affine(input_affine, oof_votes)
        ratings = np.ma.masked_invalid(y)
        moments = np.array([ratings.mean(0).filled(0), np.ma.masked_equal(ratings.std(0), 0).filled(1)])
        X = _standardize_votes(votes, moments)
        models, corrections = zip(*(_fit_residual_model(X, residuals) for residuals in (y - votes).T), strict=True)
        votes += np.column_stack(corrections)
        output_affine = fit_scales(votes, y)
        return cls(input_affine, moments, list(models), output_affine), _apply_affine(output_affine, votes)

    def transform(self, votes: np.ndarray) -> np.ndarray:
        votes = _apply_affine(self.input_affine, votes)
        X = _standardize_votes(votes, self.rating_moments)
        for target_index, model in enumerate(self.residual_models):
            if model is not None:
                votes[:, target_index] += model.predict(X)
        return _apply_affine(self.output_affine, votes)

    def to_state(self) -> State:
        return {
            "first_line": self.input_affine,
            "units": self.rating_moments,
            "curves": [None if model is None else get_state(model) for model in self.residual_models],
            "last_line": self.output_affine,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        models = [None if entry is None else set_state(_build_residual_model(), entry) for entry in state["curves"]]
        return cls(state["first_line"], state["units"], models, state["last_line"])


class RegressionVoter(Voter):
    """Fit a copy of `estimator` per group of targets. A target with fewer than 2 ratings is predicted as its mean."""

    def __init__(self, estimator: Any, output_count: int, max_features: int | None = None) -> None:
        super().__init__(estimator, output_count, max_features)
        self.target_groups: list[_TargetGroup] = []
        self.means = np.zeros(output_count)
        self.calibrator: RatingCalibrator | None = None

    def fit_held_out(self, X: Any, y: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
        self.means = _average_ratings(y)
        self.target_groups = [_TargetGroup(deepcopy(self.estimator), np.arange(self.output_count))]
        return self.target_groups[0].regressor.fit_held_out(X, y, fold_indices).reshape(y.shape)

    def can_fit_held_out(self, y: np.ndarray) -> bool:
        return super().can_fit_held_out(y) and not np.isnan(y).any()

    def calibrate_votes(self, oof_votes: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Calibrate each voter, so that a fusion does not outscore its voters through its own rescaling alone."""
        self.calibrator, corrected_votes = RatingCalibrator.fit(oof_votes, y)
        return corrected_votes

    def to_state(self) -> State:
        groups = [{"state": get_state(regressor), "targets": indices} for regressor, indices in self.target_groups]
        calibrator = self.calibrator.to_state() if self.calibrator else None
        return super().to_state() | {"parts": groups, "means": self.means, "correction": calibrator}

    def load_state(self, state: State) -> Self:
        self.target_groups = [
            _TargetGroup(set_state(deepcopy(self.estimator), group["state"]), group["targets"])
            for group in state["parts"]
        ]
        self.means = state["means"]
        self.calibrator = RatingCalibrator.from_state(state["correction"]) if state["correction"] else None
        return super().load_state(state)

    def _fit_estimator(self, X: Any, y: np.ndarray, grouping: Grouping) -> None:
        self.means, self.target_groups = _average_ratings(y), []
        for target_indices, rows in _group_targets(y):
            regressor = deepcopy(self.estimator)
            fit_params = {name: values[rows] for name, values in filter_fit_params(regressor, grouping).items()}
            regressor.fit(select_rows(X, rows), y[rows][:, target_indices], **fit_params)
            self.target_groups.append(_TargetGroup(regressor, target_indices))

    def _predict_votes(self, X: Any) -> np.ndarray:
        votes = np.tile(self.means, (len(X), 1))
        for regressor, target_indices in self.target_groups:
            votes[:, target_indices] = regressor.predict(X).reshape(len(X), -1)
        return self.calibrator.transform(votes) if self.calibrator else votes

    def _to_target_matrix(self, y: np.ndarray) -> np.ndarray:
        return y


def _group_targets(y: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (target indices, rated rows) for each pattern of missing ratings that leaves enough rows to fit."""
    targets_by_pattern: dict[bytes, list[int]] = {}
    for target_index, is_rated in enumerate(~np.isnan(y.T)):
        targets_by_pattern.setdefault(is_rated.tobytes(), []).append(target_index)
    for pattern, target_indices in targets_by_pattern.items():
        rows = np.flatnonzero(np.frombuffer(pattern, bool))
        if len(rows) >= _MIN_TRAINING_ROWS:
            yield np.array(target_indices), rows


def _average_ratings(y: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(y).mean(0).filled(np.nan)


def _apply_affine(coefficients: np.ndarray, votes: np.ndarray) -> np.ndarray:
    slopes, offsets = coefficients
    return slopes * votes + offsets


def _standardize_votes(votes: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return z-scores under the means and standard deviations in `moments`. A missing vote becomes 0."""
    means, deviations = moments
    return np.nan_to_num((votes - means) / deviations)


def _build_residual_model() -> Any:
    # Saved models depend on this `gamma`, which their state does not store.
    return classifiers.RidgeRegressor(gamma=0.8, alpha=1.0, max_centers=64)


def _fit_residual_model(X: np.ndarray, residuals: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return one target's residual model and its out-of-fold correction for each row."""
    rows, corrections = np.flatnonzero(~np.isnan(residuals)), np.zeros(len(residuals))
    if len(rows) < _MIN_RESIDUAL_MODEL_ROWS:
        return None, corrections
    model = _build_residual_model()
    corrections[rows] = model.fit_held_out(X[rows], residuals[rows], np.arange(len(rows)) % _RESIDUAL_MODEL_FOLD_COUNT)
    return model, corrections
