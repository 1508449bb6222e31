"""Ensemble diversity measures (Kuncheva and Whitaker 2003). `y_pred` has class indices, (n_voters, n_utterances)."""

import numpy as np

from emovote.core.probability import score_uar


def compute_oracle_uar(y_pred: np.ndarray, labels: np.ndarray) -> float:
    """Return the UAR of an oracle that picks a correct voter if there is one. It is an upper bound, not a score."""
    return float(score_uar(labels, np.where((y_pred == labels).any(0), labels, -1)))


def compute_disagreement(y_pred: np.ndarray) -> np.ndarray:
    """Return, for each pair of voters, the fraction of utterances on which their predictions differ."""
    return np.stack([(y_pred != voter).mean(1) for voter in y_pred])


def compute_double_error_rates(y_pred: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the double-fault measure: for each pair of voters, the fraction of utterances that both misclassify."""
    wrong = (y_pred != labels).astype(float)
    return wrong @ wrong.T / len(labels)
