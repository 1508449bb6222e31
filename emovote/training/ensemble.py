"""Ensembles: a subset of the voters with a fitted fusion rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emovote.fusion.engine import RankBy
from emovote.recipes.recipe import FusionConfig, Recipe
from emovote.tasks import Task

# Each recognizer's votes of shape (n_rows, n_outputs), by name. A row without a prediction is NaN.
Votes = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Ensemble:
    """A fitted fusion of named voters.

    Attributes
    ----------
    voters : list of str
        The voters' names, in the order of the fusion's weights.
    fusion : object
        The fitted fusion rule.
    inverse_temperature : float
        The exponent applied to the fused probabilities. A value below 1 lowers the confidence.
    interval_half_widths : ndarray of shape (n_targets,) or None
        For regression, the half-widths of the prediction intervals, from the out-of-fold errors.
    """

    voters: list[str]
    fusion: Any
    inverse_temperature: float = 1.0
    interval_half_widths: np.ndarray | None = None

    @property
    def weights(self) -> dict[str, float]:
        return dict(zip(self.voters, self.fusion.weights_.tolist(), strict=True))

    @property
    def best_voter(self) -> str:
        return self.voters[self.fusion.order_[0]]

    def fuse(self, votes: Votes) -> np.ndarray:
        """Return the fused predictions, of shape (n_rows, n_outputs). A row is NaN if any voter has no vote for it."""
        stacked, is_complete = _stack_votes(votes, self.voters)
        fused = np.full(stacked.shape[1:], np.nan)
        if is_complete.any():
            fused[is_complete] = self.fusion.fuse(stacked[:, is_complete])
        if self.inverse_temperature != 1:
            fused **= self.inverse_temperature
            fused /= fused.sum(1, keepdims=True)
        return fused


def select_complete_rows(votes: Votes, voters: Sequence[str], y_true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the stacked votes and the targets of the rows for which all `voters` have a vote."""
    stacked, is_complete = _stack_votes(votes, voters)
    return stacked[:, is_complete], y_true[is_complete]


def sort_voters(
    task: Task, oof_votes: Votes, voters: Sequence[str], y_true: np.ndarray, by: RankBy = "uar"
) -> list[str]:
    """Sort `voters` by descending out-of-fold score. Without out-of-fold votes, their order is unchanged."""
    votes, y_true = select_complete_rows(oof_votes, voters, y_true)
    return [voters[index] for index in task.rank_voters(votes, y_true, by)] if len(y_true) else list(voters)


def fit_ensembles(recipe: Recipe, task: Task, oof_votes: Votes, y_true: np.ndarray) -> dict[str, Ensemble]:
    """Fit an ensemble, with its prediction intervals, for each fusion of `recipe`."""
    ensembles = {}
    for name, config in recipe.fusions.items():
        ensemble = fit_ensemble(config, recipe, task, oof_votes, y_true)
        ensembles[name] = replace(
            ensemble, interval_half_widths=task.compute_half_widths(y_true, ensemble.fuse(oof_votes))
        )
    return ensembles


def fit_ensemble(config: FusionConfig, recipe: Recipe, task: Task, oof_votes: Votes, y_true: np.ndarray) -> Ensemble:
    if config.best_per_features:
        config = _select_best_voters(config, recipe, task, oof_votes, y_true)
    return Ensemble(
        list(config.voters),
        task.build_fusion_from_config(config).fit(*select_complete_rows(oof_votes, config.voters, y_true)),
    )


def _select_best_voters(
    config: FusionConfig, recipe: Recipe, task: Task, oof_votes: Votes, y_true: np.ndarray
) -> FusionConfig:
    """Restrict `config` to the top `best_per_features` voters of each feature set."""
    voters_by_feature_set: dict[str, list[str]] = {}
    for voter in config.voters:
        voters_by_feature_set.setdefault(recipe.recognizers[voter].features, []).append(voter)
    selected = []
    for candidates in voters_by_feature_set.values():
        selected += sort_voters(task, oof_votes, candidates, y_true, config.rank_by)[: config.best_per_features]
    return config.select_voters(selected)


def _stack_votes(votes: Votes, voters: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the votes as (n_voters, n_rows, n_outputs), and a mask of the rows for which every voter has a vote."""
    stacked = np.stack([votes[voter] for voter in voters])
    return stacked, ~np.isnan(stacked).all(2).any(0)
