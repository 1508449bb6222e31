"""Ensemble selection (Caruana et al. 2004)."""

from typing import Self

import numpy as np

from emovote.core.folds import compute_balanced_weights
from emovote.fusion.base import BaseRule
from emovote.fusion.rules import sum_rule
from emovote.fusion.weights import get_true_class_probabilities

_ROUND_COUNT = 20


class GreedyRule(BaseRule):
    """Forward selection with replacement: repeatedly add the voter that most lowers the ensemble's log loss."""

    stored_attributes = ("weights_",)

    def fit(self, votes: np.ndarray, labels: np.ndarray) -> Self:
        true_probabilities, row_weights = get_true_class_probabilities(votes, labels), compute_balanced_weights(labels)
        selection_counts = np.zeros(len(votes))
        for _ in range(_ROUND_COUNT):
            candidate_likelihoods = np.log(selection_counts @ true_probabilities + true_probabilities) @ row_weights
            selection_counts[candidate_likelihoods.argmax()] += 1
        self.weights_ = selection_counts / _ROUND_COUNT
        return self

    def shares(self, votes: np.ndarray, order: np.ndarray) -> np.ndarray:
        return sum_rule(votes[order], self.weights_[order])
