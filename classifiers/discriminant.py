"""Linear discriminant analysis within groups, for training on several corpora and generalizing to unseen ones."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import numpy as np
from scipy.linalg import solve

from emovote.classifiers.base import BaseClassifier, BaseModel, BaseRegressor, EncodedTargets, build_fold_masks
from emovote.core.contracts import Positive
from emovote.core.folds import assign_folds, group_indices_by_value
from emovote.core.probability import fit_inverse_temperature

_CALIBRATION_FOLDS = 5


class _BaseDiscriminant(BaseModel):
    """A linear model fitted within groups. Its L2 penalty is `alpha` times the mean variance of the features."""

    coefficients_: np.ndarray
    offsets_: np.ndarray

    def __init__(self, *, alpha: Positive = 2.0, random_state: int | None = 0) -> None:
        self.alpha = alpha
        self.random_state = random_state

    def _fit_model(self, X: np.ndarray, targets: EncodedTargets, groups: Any) -> None:
        groups = np.zeros(len(X), int) if groups is None else np.unique(groups, return_inverse=True)[1]
        self._fit_coefficients(X, targets, groups, self.alpha * (float(X.var(0).mean()) or 1.0))

    def _fit_coefficients(self, X: np.ndarray, targets: EncodedTargets, groups: np.ndarray, penalty: float) -> None:
        raise NotImplementedError

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coefficients_ + self.offsets_


class DiscriminantRegressor(_BaseDiscriminant, BaseRegressor):
    """Ridge regression within groups, so that a corpus's channel is not confounded with its typical ratings.

    Groups have equal weight. If most rows are in groups with constant ratings, all rows form one group. The
    parameters are those of `DiscriminantClassifier`.
    """

    stored_attributes = ("target_mean_", "target_deviation_", "coefficients_", "offsets_")

    def _fit_coefficients(self, X: np.ndarray, targets: EncodedTargets, groups: np.ndarray, penalty: float) -> None:
        _, ratings = np.unique(targets.values, axis=0, return_inverse=True)
        if _is_in_mixed_group(ratings.ravel(), groups).mean() < 0.5:
            groups = np.zeros_like(groups)
        cells = _group_cells(targets.labels, groups)
        inputs, outputs = _compute_residuals(X, cells, groups), _compute_residuals(targets.values, cells, groups)
        self.coefficients_ = _solve_shrunk(inputs, inputs.T @ outputs, penalty)
        self.offsets_ = -X.mean(0, dtype=float) @ self.coefficients_


class DiscriminantClassifier(_BaseDiscriminant, BaseClassifier):
    """Fisher's linear discriminant under the model x = class mean + group offset + noise.

    Classes are compared within groups, so a corpus's language or channel is not confounded with its frequent classes.
    Groups have equal weight. A group with one class, such as ordinary speech, contributes only to the noise
    covariance. If most rows are in such groups, all rows form one group. Probabilities are calibrated on held-out
    groups.

    Parameters
    ----------
    alpha : float, default=2.0
        The shrinkage of the noise covariance, relative to the mean variance of the features.
    random_state : int or None, default=0
        The seed of the calibration folds.
    """

    stored_attributes = ("classes_", "coefficients_", "offsets_", "sharpness_")
    _regressor_class = DiscriminantRegressor

    def _fit_coefficients(self, X: np.ndarray, targets: EncodedTargets, groups: np.ndarray, penalty: float) -> None:
        self.coefficients_, self.offsets_ = _fit_discriminant(X, targets.labels, groups, penalty)
        self.sharpness_ = self._calibrate_temperature(X, targets.labels, groups, penalty)

    def _calibrate_temperature(self, X: np.ndarray, labels: np.ndarray, groups: np.ndarray, penalty: float) -> float:
        """Return the geometric mean of the folds' inverse temperatures. One corpus would dominate a pooled fit."""
        rows = np.flatnonzero(_is_compared(labels, groups))
        folds, inverse_temperatures = (
            assign_folds(labels[rows], groups[rows], _CALIBRATION_FOLDS, self.random_state),
            [],
        )
        for mask in build_fold_masks(folds):
            validation_rows, train_rows = rows[mask], np.delete(np.arange(len(X)), rows[mask])
            if len(np.unique(labels[train_rows])) == len(self.classes_):
                coefficients, offsets = _fit_discriminant(
                    X[train_rows], labels[train_rows], groups[train_rows], penalty
                )
                inverse_temperatures.append(
                    fit_inverse_temperature(X[validation_rows] @ coefficients + offsets, labels[validation_rows])
                )
        return geometric_mean(inverse_temperatures or [1.0])


@dataclass(frozen=True)
class _Cell:
    """The rows of one class in one group."""

    group: int
    label: int
    rows: np.ndarray


def _fit_discriminant(X: np.ndarray, labels: np.ndarray, groups: np.ndarray, penalty: float) -> tuple[np.ndarray, ...]:
    """Return the coefficients (columns x classes) and offsets of the classes' log likelihoods."""
    if not _can_compare_within(labels, groups):
        groups = np.zeros_like(groups)
    is_compared = _is_compared(labels, groups)
    class_count, cells = labels.max() + 1, _group_cells(labels, groups)
    means = _estimate_class_means(X, [cell for cell in cells if is_compared[cell.rows[0]]], class_count)
    center = means.mean(0)
    coefficients = _solve_shrunk(_compute_residuals(X, cells, groups), (means - center).T, penalty)
    return coefficients, -np.einsum("ck,kc->c", (means + center) / 2, coefficients)


def _solve_shrunk(residuals: np.ndarray, right_sides: np.ndarray, penalty: float) -> np.ndarray:
    covariance = residuals.T @ residuals
    covariance[np.diag_indices_from(covariance)] += penalty
    return solve(covariance, right_sides.astype(np.float32), assume_a="pos", overwrite_a=True)


def _group_cells(labels: np.ndarray, groups: np.ndarray) -> list[_Cell]:
    rows_by_cell = group_indices_by_value(groups * (labels.max() + 1) + labels).values()
    return [_Cell(groups[rows[0]], labels[rows[0]], rows) for rows in rows_by_cell]


def _is_in_mixed_group(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Mark the rows whose group has several classes."""
    groups_of_cells = np.unique(np.column_stack([groups, labels]), axis=0)[:, 0]
    return np.bincount(groups_of_cells)[groups] > 1


def _can_compare_within(labels: np.ndarray, groups: np.ndarray) -> bool:
    is_mixed = _is_in_mixed_group(labels, groups)
    return is_mixed.mean() >= 0.5 and len(np.unique(labels[is_mixed])) == len(np.unique(labels))


def _is_compared(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Mark the rows that the classes' means come from."""
    return _is_in_mixed_group(labels, groups) if _can_compare_within(labels, groups) else np.ones(len(labels), bool)


def _estimate_class_means(X: np.ndarray, cells: list[_Cell], class_count: int) -> np.ndarray:
    """Each class's mean in the average group, by least squares on the cells' means."""
    means = np.array([X[cell.rows].mean(0, dtype=float) for cell in cells])
    design = np.eye(class_count)[[cell.label for cell in cells]]
    members = group_indices_by_value([cell.group for cell in cells]).values()
    group_means = np.array([means[member].mean(0) for member in members])
    group_mixes = np.array([design[member].mean(0) for member in members])
    for member, group_mean, group_mix in zip(members, group_means, group_mixes, strict=True):
        means[member] -= group_mean
        design[member] -= group_mix
    contrasts = np.linalg.lstsq(design, means, rcond=1e-8)[0]
    return contrasts + (group_means - group_mixes @ contrasts).mean(0)


def _compute_residuals(X: np.ndarray, cells: list[_Cell], groups: np.ndarray) -> np.ndarray:
    """Return the rows minus their cell's mean, scaled so that R.T @ R is the mean of the groups' covariances."""
    sizes = np.bincount(groups)
    residuals = np.empty_like(X)
    for cell in cells:
        weight = 1 / (sizes[cell.group] * np.count_nonzero(sizes))
        residuals[cell.rows] = (X[cell.rows] - X[cell.rows].mean(0)) * np.sqrt(weight)
    return residuals
