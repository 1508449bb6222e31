"""Logistic fusion: P = softmax(sum of w_k log p_k + offset of the class). It fits weights and calibration jointly."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np

from emovote.core.folds import compute_balanced_weights
from emovote.core.probability import fit_inverse_temperature, softmax
from emovote.fusion.base import BaseRule, LinearForm
from emovote.fusion.rules import normalize_weights, to_log_probabilities

# The precision of a Gaussian prior. It matters for a few hundred utterances and fades beyond.
_PRIOR_PRECISION = 20.0
# The precision around the weights that a recipe expects. Scores on few speakers estimate a voter's weight poorly,
# however many utterances there are, so only thousands of utterances outweigh this prior.
_EXPECTED_WEIGHTS_PRECISION = 1000.0
_MAX_STEPS = 50
_MIN_STEP = 1e-8
_MIN_IMPROVEMENT = 1e-6


class LogisticRule(BaseRule):
    """Minimizes the class-balanced log loss, with non-negative weights.

    `expected` has the voters' relative weights under a strong prior. Without it, a weak prior favors equal weights.
    """

    stored_attributes = ("weights_", "offsets_")
    calibrated = True

    def __init__(self, expected: Sequence[float] | None = None) -> None:
        self.expected = expected

    def fit(self, votes: np.ndarray, labels: np.ndarray) -> Self:
        loss, voter_count = LogLoss(votes, labels), len(votes)
        if self.expected is not None:
            expected_weights = normalize_weights(voter_count, self.expected)
            loss.prior_center[:voter_count] = expected_weights * fit_inverse_temperature(
                np.tensordot(expected_weights, to_log_probabilities(votes), 1), labels
            )
            loss.prior_precision[:voter_count] = _EXPECTED_WEIGHTS_PRECISION
        parameters, _ = minimize_loss(loss)
        self.weights_, self.offsets_ = np.split(parameters, [voter_count])
        return self

    def shares(self, votes: np.ndarray, order: np.ndarray) -> np.ndarray:
        return softmax(np.tensordot(self.weights_, to_log_probabilities(votes), 1) + self.offsets_)

    @property
    def is_linear(self) -> bool:
        return self.expected is None

    def linear_form(self, votes: np.ndarray, labels: np.ndarray) -> LinearForm:
        """An offset's table is 1 in its class's column."""
        _, utterance_count, class_count = votes.shape
        offset_tables = np.broadcast_to(np.eye(class_count)[:, None], (class_count, utterance_count, class_count))
        parameters, hessian = minimize_loss(LogLoss(votes, labels))
        tables = np.concatenate([to_log_probabilities(votes), offset_tables])
        return LinearForm(tables, partial(_approximate_subset_parameters, parameters, hessian))


class LogLoss:
    """The loss with its prior. Its parameters are a weight for each voter, then an offset for each class."""

    def __init__(self, votes: np.ndarray, labels: np.ndarray) -> None:
        voter_count, utterance_count, class_count = votes.shape
        self.logs = np.ascontiguousarray(
            to_log_probabilities(votes).transpose(0, 2, 1), float
        )  # voters x classes x utterances
        self.row_weights = compute_balanced_weights(labels)
        true_logs = self.logs[:, labels, np.arange(utterance_count)]
        self.observed = np.r_[true_logs @ self.row_weights, np.bincount(labels, self.row_weights, class_count)]
        self.prior_precision = np.full(voter_count + class_count, _PRIOR_PRECISION)
        self.prior_center = np.r_[np.full(voter_count, 1 / voter_count), np.zeros(class_count)]  # the product rule
        self.lower_bounds = np.r_[np.zeros(voter_count), np.full(class_count, -np.inf)]

    def compute_value(self, parameters: np.ndarray) -> float:
        scores = self._compute_logits(parameters)
        highest = scores.max(0)
        log_totals = highest + np.log(np.exp(scores - highest).sum(0))
        penalty = self.prior_precision @ (parameters - self.prior_center) ** 2 / 2
        return log_totals @ self.row_weights - parameters @ self.observed + penalty

    def compute_derivatives(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the Hessian."""
        probabilities = softmax(self._compute_logits(parameters), 0)
        expected = np.vstack([np.einsum("vcn,cn->vn", self.logs, probabilities), probabilities])
        prior_gradient = self.prior_precision * (parameters - self.prior_center)
        gradient = expected @ self.row_weights - self.observed + prior_gradient
        covariance = (
            self._compute_second_moments(probabilities * self.row_weights) - (expected * self.row_weights) @ expected.T
        )
        return gradient, covariance + np.diag(self.prior_precision)

    def _compute_logits(self, parameters: np.ndarray) -> np.ndarray:
        """Return the logits, of shape (n_classes, n_utterances)."""
        voter_count, class_count, utterance_count = self.logs.shape
        weighted_logs = parameters[:voter_count] @ self.logs.reshape(voter_count, -1)
        return weighted_logs.reshape(class_count, utterance_count) + parameters[voter_count:, None]

    def _compute_second_moments(self, weighted_probabilities: np.ndarray) -> np.ndarray:
        """Return the second moments of the log probabilities and class indicators, without building the indicators."""
        voter_count = len(self.logs)
        weighted = self.logs * weighted_probabilities
        among_voters = weighted.reshape(voter_count, -1) @ self.logs.reshape(voter_count, -1).T
        voters_by_classes = weighted.sum(2)
        return np.block(
            [[among_voters, voters_by_classes], [voters_by_classes.T, np.diag(weighted_probabilities.sum(1))]]
        )


def minimize_loss(loss: LogLoss) -> tuple[np.ndarray, np.ndarray]:
    """Run projected Newton steps. Return the parameters and the last Hessian."""
    parameters = loss.prior_center
    value = loss.compute_value(parameters)
    for _ in range(_MAX_STEPS):
        gradient, hessian = loss.compute_derivatives(parameters)
        free = (parameters > loss.lower_bounds) | (gradient < 0)
        step = np.zeros_like(parameters)
        step[free] = np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
        previous_value = value
        parameters, value = _search_line(loss, parameters, step, previous_value)
        if previous_value - value < _MIN_IMPROVEMENT:
            break
    return parameters, hessian


def _search_line(loss: LogLoss, start: np.ndarray, step: np.ndarray, start_value: float) -> tuple[np.ndarray, float]:
    """Halve `step` until the loss does not increase. Return the new parameters and their loss."""
    while True:
        parameters = np.maximum(start - step, loss.lower_bounds)
        value = loss.compute_value(parameters)
        too_long = value > start_value and np.abs(step).max() > _MIN_STEP
        if not too_long:
            return parameters, value
        step = step / 2


def _approximate_subset_parameters(parameters: np.ndarray, hessian: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Approximate each subset's optimum to second order, with the excluded voters' weights fixed at 0."""
    free = np.ones((len(masks), len(parameters)), bool)
    free[:, : masks.shape[1]] = masks
    systems = np.where(free[:, :, None] & free[:, None], hessian, np.eye(len(parameters)))
    right_sides = free * (hessian @ parameters)
    return np.linalg.solve(systems, right_sides[..., None])[..., 0]
