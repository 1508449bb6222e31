"""Grouped, stratified fold assignment, balanced sample weights, and row selection."""

from typing import Any

import numpy as np


def assign_folds(labels: np.ndarray, groups: np.ndarray | None, fold_count: int, seed: int | None) -> np.ndarray:
    """Return a fold index per row, keeping each group in one fold and stratifying by class.

    Unlike scikit-learn's splitters, this accepts classes with fewer rows than folds, and makes one fold per group if
    there are fewer groups than folds. With fewer than 2 groups, each row is its own group.
    """
    classes = np.unique(labels, return_inverse=True)[1]
    group_indices = _encode_groups(groups, len(labels))
    # The fraction of each class's rows that is in each group, and in each fold so far.
    group_fractions = np.zeros((group_indices.max() + 1, classes.max() + 1))
    np.add.at(group_fractions, (group_indices, classes), 1 / np.bincount(classes)[classes])
    fold_fractions = np.zeros((min(fold_count, len(group_fractions)), classes.max() + 1))
    group_folds = np.empty(len(group_fractions), int)
    for group in np.random.default_rng(seed).permutation(len(group_fractions)):
        # The fold with the fewest rows of this group's classes; the epsilon breaks ties toward the smallest fold.
        fold = np.argmin(fold_fractions @ (group_fractions[group] + 1e-9))
        group_folds[group] = fold
        fold_fractions[fold] += group_fractions[group]
    return group_folds[group_indices]


def _encode_groups(groups: np.ndarray | None, row_count: int) -> np.ndarray:
    """Index the groups in order of first appearance, so that renaming speakers does not change the folds."""
    if groups is None or len(np.unique(groups)) < 2:
        return np.arange(row_count)
    _, first_rows, sorted_indices = np.unique(groups, return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(first_rows))
    return ranks[sorted_indices]


def group_indices_by_value(values: Any) -> dict[Any, np.ndarray]:
    """Map each distinct value to its row indices. One sort avoids a mask per value, which would be quadratic."""
    distinct, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    rows = np.split(np.argsort(value_indices, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(distinct.tolist(), rows, strict=True))


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Return sample weights with a mean of 1 and an equal sum for each class."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return (len(labels) / (len(counts) * counts))[classes]


def select_rows(values: Any, rows: np.ndarray) -> Any:
    """Index a matrix, a disk-backed array or a list of frame arrays by `rows`."""
    return [values[row] for row in rows] if isinstance(values, list) else values[rows]
