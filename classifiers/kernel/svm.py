"""Support vector machines: LIBSVM for small training sets, and a primal solver on Nystrom features for large ones."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from sklearn.svm import SVC, SVR

from emovote.classifiers.base import EncodedTargets, KernelClassifier, KernelRegressor, build_fold_masks
from emovote.classifiers.kernel.base import BaseKernelModel, Kernel
from emovote.classifiers.kernel.solvers import (
    LinearSolution,
    add_penalty,
    center_columns,
    compute_inverse_factor,
    compute_weighted_gram,
)
from emovote.core.contracts import Count, Positive
from emovote.core.folds import compute_balanced_weights

_EPSILON = 0.1  # the half-width of the insensitive tube, in standard deviations of the target


class _BaseSVM(BaseKernelModel):
    """One soft-margin SVM per output."""

    def __init__(
        self,
        *,
        kernel: Kernel = "rbf",
        gamma: Positive = 1.0,
        C: Positive = 3.0,
        max_centers: Count = 3072,
        random_state: int | None = 0,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.C = C
        self.max_centers = max_centers
        self.random_state = random_state

    def _compute_slack(self, values: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the signed distance by which each score violates its margin."""
        raise NotImplementedError

    def _solve_output(self, kernel: np.ndarray, values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the dual coefficients and the offset of one output."""
        raise NotImplementedError

    def _fit_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        centers = self._select_centers(X, targets.labels, self.max_centers)
        if len(centers) < len(X):
            design, whitening = self._build_nystrom_features(X)
            coefficients, offsets, held_out = solve_squared_slack(design, targets, folds, self.C, self._compute_slack)
            self._store_solution(whitening @ coefficients, offsets)
            return held_out
        kernel = self._build_design_matrix(X).astype(float)
        held_out = np.empty(targets.values.shape)
        for mask in build_fold_masks(folds):
            coefficients, offsets = self._solve_dual(kernel, targets, np.flatnonzero(~mask))
            held_out[mask] = kernel[mask] @ coefficients + offsets
        self._store_solution(*self._solve_dual(kernel, targets, np.arange(len(X))))
        return held_out

    def _solve_dual(
        self, kernel: np.ndarray, targets: EncodedTargets, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        used_kernel, weights = kernel[np.ix_(rows, rows)], compute_balanced_weights(targets.labels[rows])
        coefficients, offsets = np.zeros(targets.values.shape), np.zeros(targets.values.shape[1])
        for output, values in enumerate(targets.values[rows].T):
            coefficients[rows, output], offsets[output] = self._solve_output(used_kernel, values, weights)
        return coefficients, offsets


class SVMRegressor(_BaseSVM, KernelRegressor):
    """Support vector regression of each target. The parameters are those of `SVMClassifier`."""

    stored_attributes = (
        "target_mean_",
        "target_deviation_",
        "mean_",
        "scale_",
        "centers_",
        "coefficients_",
        "offsets_",
    )

    def _compute_slack(self, values: np.ndarray, scores: np.ndarray) -> np.ndarray:
        errors = values - scores
        return errors - errors.clip(-_EPSILON, _EPSILON)

    def _solve_output(self, kernel: np.ndarray, values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
        return _extract_dual_solution(
            SVR(kernel="precomputed", C=self.C, epsilon=_EPSILON).fit(kernel, values, weights)
        )


class SVMClassifier(_BaseSVM, KernelClassifier):
    """A one-vs-rest support vector machine, with a softmax that is calibrated on out-of-fold scores.

    Parameters
    ----------
    kernel : {"rbf", "linear"}, default="rbf"
    gamma : float, default=1.0
        The RBF kernel is exp(-gamma d² / D²), where D² is the mean squared distance between training rows.
    C : float, default=3.0
        The inverse regularization strength.
    max_centers : int, default=3072
        Up to this many rows, LIBSVM solves the dual exactly. With more, the squared hinge loss is minimized on this
        many Nystrom features, in linear time.
    random_state : int or None, default=0
        The seed of center sampling and of the calibration folds.
    """

    stored_attributes = ("classes_", "mean_", "scale_", "centers_", "coefficients_", "offsets_", "sharpness_")
    _regressor_class = SVMRegressor

    def _compute_slack(self, values: np.ndarray, scores: np.ndarray) -> np.ndarray:
        signs = np.sign(values)
        return signs * np.maximum(1 - signs * scores, 0)

    def _solve_output(self, kernel: np.ndarray, values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
        in_class = values > 0
        if in_class.all() or not in_class.any():
            return np.zeros(len(values)), np.sign(values[0])
        return _extract_dual_solution(
            SVC(kernel="precomputed", C=self.C, random_state=0).fit(kernel, in_class, weights)
        )


def _extract_dual_solution(estimator: SVC | SVR) -> tuple[np.ndarray, float]:
    coefficients = np.zeros(estimator.shape_fit_[0])
    coefficients[estimator.support_] = estimator.dual_coef_[0]
    return coefficients, estimator.intercept_[0]


# Maps targets and scores to the signed distance by which each score violates its margin.
Slack = Callable[[np.ndarray, np.ndarray], np.ndarray]


def solve_squared_slack(
    design: np.ndarray, targets: EncodedTargets, folds: np.ndarray, cost: float, slack: Slack
) -> LinearSolution:
    """Fit one linear L2-loss SVM per output, in time linear in the number of rows.

    The fits without each fold and the fit to all rows are one L-BFGS problem, since reading the design matrix
    dominates the cost.
    """
    masks = build_fold_masks(folds)
    weights = _build_fit_weights(targets.labels, masks, cost)
    mean = center_columns(design, weights[:, -1, 0])
    loss = _SlackLoss(design, targets.values, weights, slack)
    optimum = minimize(
        loss, loss.get_initial_variables(), jac=True, method="L-BFGS-B", options={"maxiter": 150, "ftol": 1e-5}
    )
    coefficients, offsets, scores = loss.unpack_variables(optimum.x)
    output_count = scores.shape[2]
    coefficients, offsets = coefficients[:, -output_count:], offsets[-output_count:]
    fit_without_row = np.argmax(masks, 0)
    return LinearSolution(coefficients, offsets - mean @ coefficients, scores[np.arange(len(scores)), fit_without_row])


def _build_fit_weights(labels: np.ndarray, masks: list[np.ndarray], cost: float) -> np.ndarray:
    """Return sample weights of shape (n_samples, n_fits, 1). Each fit excludes one fold, and the last uses all rows."""
    used_rows = [~mask for mask in masks] + [np.ones(len(labels), bool)]
    weights = np.zeros((len(labels), len(used_rows), 1), np.float32)
    for fit, used in enumerate(used_rows):
        weights[used, fit, 0] = cost * compute_balanced_weights(labels[used])
    return weights


class _SlackLoss:
    """The summed loss of all fits and outputs.

    Its variables are preconditioned by the Hessian that results if every row has slack. L-BFGS then converges in about
    20 steps.
    """

    def __init__(self, design: np.ndarray, values: np.ndarray, weights: np.ndarray, slack: Slack) -> None:
        self.design = design
        self.weights = weights
        self.values = values[:, None]  # rows x 1 x outputs
        self.slack = slack
        all_rows_weights = weights[:, -1, 0]
        curvature = add_penalty(compute_weighted_gram(design, all_rows_weights).astype(float), 1)
        self.coefficient_scale = compute_inverse_factor(curvature).astype(np.float32)
        self.offset_scale = all_rows_weights.sum() ** -0.5

    def get_initial_variables(self) -> np.ndarray:
        model_count = self.weights.shape[1] * self.values.shape[2]
        return np.zeros((self.design.shape[1] + 1) * model_count)

    def unpack_variables(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the coefficients, the offsets, and the scores of shape (n_samples, n_fits, n_outputs)."""
        parameters = variables.reshape(self.design.shape[1] + 1, -1).astype(np.float32)
        coefficients = self.coefficient_scale @ parameters[:-1]
        offsets = self.offset_scale * parameters[-1]
        scores = self.design @ coefficients + offsets
        return coefficients, offsets, scores.reshape(*self.weights.shape[:2], -1)

    def __call__(self, variables: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient."""
        coefficients, _, scores = self.unpack_variables(variables)
        slack = self.slack(self.values, scores)
        value = (np.square(coefficients).sum(dtype=float) + (self.weights * slack**2).sum(dtype=float)) / 2
        score_gradient = (-self.weights * slack).reshape(len(scores), -1)
        coefficient_gradient = self.coefficient_scale.T @ (coefficients + self.design.T @ score_gradient)
        offset_gradient = self.offset_scale * score_gradient.sum(0)
        return value, np.vstack([coefficient_gradient, offset_gradient]).ravel().astype(float)
