"""Logistic fusion with an informative prior, for adapting a saved model with few utterances."""

from typing import Self

import numpy as np

from emovote.core.probability import softmax
from emovote.fusion.engine import Fusion
from emovote.fusion.logistic import LogisticRule, LogLoss, minimize_loss
from emovote.fusion.rules import to_log_probabilities

# Precisions of Gaussian priors. In a new language or channel, a model's main error is an offset per class, which 2
# utterances per class already reveal. Estimating a voter's weight takes many more.
_WEIGHT_PRECISION, _OFFSET_PRECISION = 10.0, 1.0
_OTHER_VOTERS_WEIGHT = 1.0


class AnchoredRule(LogisticRule):
    """The logistic rule with another prior: the first voter has half the weight, and offsets are penalized less.

    A class without training utterances gets zero from every trained voter, which would rule it out. It keeps the first
    voter's probability instead, and the rule divides the remainder. `trained_classes_` then lists the other classes.
    """

    trained_classes_: np.ndarray | None = None

    def fit(self, votes: np.ndarray, labels: np.ndarray) -> Self:
        voter_count, _, class_count = votes.shape
        trained_classes = np.union1d(labels, np.flatnonzero(votes[1:].any((0, 1))))
        if len(trained_classes) < class_count:
            self.trained_classes_ = trained_classes
        loss = LogLoss(votes[..., trained_classes], np.searchsorted(trained_classes, labels))
        loss.prior_center[0] = 1.0
        loss.prior_center[1:voter_count] = _OTHER_VOTERS_WEIGHT / (voter_count - 1)
        loss.prior_precision[:voter_count] = _WEIGHT_PRECISION
        loss.prior_precision[voter_count:] = _OFFSET_PRECISION
        self.offsets_ = np.zeros(class_count)
        self.weights_, self.offsets_[trained_classes] = np.split(minimize_loss(loss)[0], [voter_count])
        return self

    def shares(self, votes: np.ndarray, order: np.ndarray) -> np.ndarray:
        trained_classes = self.trained_classes_
        if trained_classes is None:
            return super().shares(votes, order)
        scores = np.tensordot(self.weights_, to_log_probabilities(votes), 1) + self.offsets_
        probabilities = votes[0].astype(float)
        trained_total = probabilities[:, trained_classes].sum(1, keepdims=True)
        probabilities[:, trained_classes] = trained_total * softmax(scores[:, trained_classes])
        return probabilities

    @property
    def is_linear(self) -> bool:
        return False


class AnchoredFusion(Fusion):
    """A `Fusion` under `AnchoredRule`. It depends on the voters' order, so recipes and searches cannot name it."""

    def __init__(self) -> None:
        super().__init__("logistic")

    def build_rule(self) -> AnchoredRule:
        return AnchoredRule()
