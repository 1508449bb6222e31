"""Traversal of a recipe's feature chains, shared by fitting and prediction, and speaker normalization."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.folds import group_indices_by_value
from emovote.recipes.recipe import BASE_VOTERS, Recipe, Step

MIN_UTTERANCES_TO_NORMALIZE = 5

# Maps a chain and the input of its last step to that step's output. An extractor's input is None.
StepFunction = Callable[[Sequence[Step], Any], Any]


def iter_classifier_inputs(
    recipe: Recipe, names: Collection[str], apply_step: StepFunction
) -> Iterator[tuple[str, Any]]:
    """Yield (name, features) for the recognizers in `names`. A shared step runs once, and is freed after use."""
    outputs: dict[str, Any] = {}
    pending = {name: recognizer for name, recognizer in recipe.recognizers.items() if name in names}
    for name, recognizer in list(pending.items()):
        X = None
        for depth, step in enumerate(recognizer.chain, 1):
            if step.key not in outputs:
                outputs[step.key] = apply_step(recognizer.chain[:depth], X)
            X = outputs[step.key]
        del pending[name]
        required_keys = {step.key for pending_recognizer in pending.values() for step in pending_recognizer.chain}
        outputs = {key: output for key, output in outputs.items() if key in required_keys}
        yield name, X


def partition_voters(recipe: Recipe, voters: Collection[str]) -> list[list[str]]:
    """Partition `voters` into groups that share no transform and no base model, and so can be fitted in parallel."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in voters:
        if name in BASE_VOTERS and recipe.base_inputs:
            dependency = ("base", "")
        else:
            transforms = recipe.recognizers[name].chain[1:]
            dependency = ("transform", transforms[0].key) if transforms else ("nothing", name)
        groups.setdefault(dependency, []).append(name)
    return list(groups.values())


def subtract_speaker_means(
    X: Any, speakers: np.ndarray, is_augmented: np.ndarray, utterance_indices: np.ndarray | None = None
) -> Any:
    """Subtract each speaker's mean feature vector.

    Parameters
    ----------
    X : ndarray of shape (n_rows, n_features)
        Frame-level features, which are not an array, are returned unchanged.
    speakers : ndarray of shape (n_rows,)
    is_augmented : ndarray of bool of shape (n_rows,)
        Augmented rows are excluded from the means, since a test set has none.
    utterance_indices : ndarray of shape (n_rows,), optional
        The utterance of each row. By default, each row is one utterance.

    Returns
    -------
    ndarray of shape (n_rows, n_features)
    """
    if not isinstance(X, np.ndarray):
        return X
    if not all(speakers):
        raise EmovoteError("Speaker normalization needs every utterance's speaker. Pass a table with a speaker column.")
    normalized = X.copy()
    for speaker, rows in group_indices_by_value(speakers).items():
        original_rows = rows[~is_augmented[rows]]
        utterance_count = len(
            original_rows if utterance_indices is None else np.unique(utterance_indices[original_rows])
        )
        if utterance_count < MIN_UTTERANCES_TO_NORMALIZE:
            raise EmovoteError(
                f"Speaker normalization needs at least {MIN_UTTERANCES_TO_NORMALIZE} utterances per speaker in each "
                f"training or test set, but '{speaker}' has {utterance_count}. A long recording counts once, since "
                "subtracting its own mean would remove its emotion."
            )
        normalized[rows] -= X[original_rows].mean(0)
    return normalized
