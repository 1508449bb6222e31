"""The CNN paper's voting strategies, in which the one-second windows of an utterance are the voters."""

from collections.abc import Sequence

import numpy as np

from emovote.core.errors import make_unknown_name_error
from emovote.fusion.rules import max_rule, sign_vote, sum_rule

WINDOW_RULES = {"majority": sign_vote, "average": sum_rule, "maximum": max_rule}


def fuse_windows(windows: Sequence[np.ndarray], voting: str) -> np.ndarray:
    """Reduce each utterance's (n_windows, n_classes) probabilities to one row. The most confident window wins ties."""
    if voting not in WINDOW_RULES:
        raise make_unknown_name_error("segment voting", voting, WINDOW_RULES)
    counts = np.array([len(utterance) for utterance in windows])
    fused = np.empty((len(windows), windows[0].shape[1]))
    for count in np.unique(counts):
        rows = np.flatnonzero(counts == count)
        votes = np.stack([windows[row] for row in rows.tolist()], 1)
        order = np.argsort(-votes.max(2), 0, kind="stable")
        fused[rows] = WINDOW_RULES[voting](np.take_along_axis(votes, order[..., None], 0))
    return fused
