"""Test scores of other voter subsets under each fusion of a run, for the report's interactive explorer.

Choosing a subset by these scores is optimistically biased; `selection.py` gives an unbiased estimate.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.folds import compute_balanced_weights
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.run import Run
from emovote.fusion.rules import TABLES
from emovote.fusion.search import build_subset_scorer
from emovote.recipes.recipe import AdaptedFusionConfig, FusionConfig, Recipe
from emovote.training.ensemble import fit_ensemble, sort_voters

VoterSubset = frozenset[str]

# Untrained rules score many subsets in one matrix product; the others fit each subset in every fold. The budgets
# limit the number of vote values that one method processes, which bounds the report's time on a large run.
_MAX_VECTORIZED_SUBSETS, _VECTORIZED_BUDGET = 2047, 600_000_000
_MAX_FITTED_SUBSETS, _FITTED_BUDGET = 31, 75_000_000
_FIT_OVERHEAD_ROWS = 1000  # the fixed cost of a fit, in rows
_MAX_VECTORIZED_VOTERS = 24  # slightly above this, the vectorized tie-break loses precision


@dataclass(frozen=True)
class FusionMethod:
    """A fusion of the run or an untrained rule, with the `scores` of subsets of `candidates`."""

    name: str
    plan: FusionConfig
    candidates: Sequence[str]
    scores: dict[VoterSubset, float]


def explore_subsets(run: Run, recipe: Recipe) -> list[FusionMethod]:
    """Score subsets under the run's fusions, then under the task's first two rules, averaging over the repeats."""
    methods = []
    for name, plan in recipe.fusions.items():
        method = explore_plan(run, recipe, f"fusion:{name}", plan)
        # Use the reported score: the run fused per segment, and a saved model's fusion was fitted on other votes.
        scores = run.metrics["systems"][method.name]
        method.scores[frozenset(plan.voters)] = scores.get("repeat_mean", scores)[run.task.score_key]
        methods.append(method)
    for rule in run.task.rules[:2]:
        plan = FusionConfig(rule, tuple(run.recognizers), "equal", "best", "uar", None)
        methods.append(explore_plan(run, recipe, f"rule:{rule}", plan))
    return methods


def explore_plan(run: Run, recipe: Recipe, name: str, plan: FusionConfig) -> FusionMethod:
    """Score as many subsets as the budget allows, starting with those closest to `plan.voters`."""
    if isinstance(plan, AdaptedFusionConfig):  # its rule requires the base model as the first voter
        return FusionMethod(name, plan, [], {})
    if _can_vectorize(run, plan):
        full_plan = replace(plan, voters=tuple(dict.fromkeys([*plan.voters, *run.recognizers])))
        return FusionMethod(name, plan, full_plan.voters, _explore_vectorized(run, recipe, full_plan, plan.voters))
    return FusionMethod(name, plan, plan.voters, _explore_by_fitting(run, recipe, plan))


def _explore_vectorized(run: Run, recipe: Recipe, plan: FusionConfig, start: Sequence[str]) -> dict[VoterSubset, float]:
    max_count = min(
        _MAX_VECTORIZED_SUBSETS, _VECTORIZED_BUDGET // _count_vote_values(run, plan, len(run.test_utterances))
    )
    subsets = _list_nearest_subsets(start, plan.voters, max_count)
    scores = np.mean([_score_subsets_vectorized(repeat, recipe, plan, subsets) for repeat in run.repeats], 0)
    return dict(zip(subsets, scores.tolist(), strict=True))


def _explore_by_fitting(run: Run, recipe: Recipe, plan: FusionConfig) -> dict[VoterSubset, float]:
    row_count = len(run.folds) * (len(run.utterances) + _FIT_OVERHEAD_ROWS)
    max_count = min(_MAX_FITTED_SUBSETS, _FITTED_BUDGET // _count_vote_values(run, plan, row_count))
    scores = {}
    for subset in _list_nearest_subsets(plan.voters, plan.voters, max_count):
        with suppress(EmovoteError):  # the voters lack the out-of-fold votes that the rule needs, or all weights are 0
            by_repeat = [_score_fitted_subset(repeat, recipe, plan.select_voters(subset)) for repeat in run.repeats]
            scores[subset] = float(np.mean(by_repeat))
    return scores


def _count_vote_values(run: Run, plan: FusionConfig, row_count: int) -> int:
    return len(run.repeats) * row_count * len(run.task.names) * len(plan.voters)


def _list_nearest_subsets(start: Sequence[str], candidates: Sequence[str], max_count: int) -> list[VoterSubset]:
    """List `start`, then for k = 1, 2, ... the subsets at Hamming distance k from it and the subsets of size k."""
    subsets = {frozenset(start): None}
    for size in range(1, len(candidates) + 1):
        for origin in (frozenset(start), frozenset[str]()):
            for changed in combinations(candidates, size):
                if len(subsets) >= max_count:
                    return list(subsets)
                if origin != set(changed):
                    subsets[origin.symmetric_difference(changed)] = None
    return list(subsets)


def _score_fitted_subset(run: Run, recipe: Recipe, plan: FusionConfig) -> float:
    def fuse_fold(fold: Fold) -> np.ndarray:
        return fit_ensemble(plan, recipe, run.task, fold.inner, run.all_y_true[fold.train]).fuse(fold.votes)

    return run.task.score(run.y_true, run.concatenate_folds(fuse_fold))


def _can_vectorize(run: Run, plan: FusionConfig) -> bool:
    """Return whether the rule is unweighted and all voters have out-of-fold votes on the same rows.

    Only then does one ranking of the voters hold for every subset.
    """
    is_unweighted = run.task.resolve_rule(plan.rule) in TABLES and plan.weights == "equal"
    missing_row_patterns = {np.isnan(votes[:, 0]).tobytes() for votes in run.folds[0].inner.values()}
    return is_unweighted and len(missing_row_patterns) == 1 and len(run.recognizers) <= _MAX_VECTORIZED_VOTERS


def _score_subsets_vectorized(run: Run, recipe: Recipe, plan: FusionConfig, subsets: list[VoterSubset]) -> np.ndarray:
    """Return each subset's UAR as a sum of per-fold contributions. A rejected utterance contributes 0."""
    sample_weights = np.zeros(len(run.utterances))
    sample_weights[run.concatenate_folds(lambda fold: fold.test)] = compute_balanced_weights(run.y_true) / len(
        run.y_true
    )
    membership_masks = {voter: np.array([voter in subset for subset in subsets]) for voter in plan.voters}
    scores, rule = np.zeros(len(subsets)), run.task.resolve_rule(plan.rule)
    for fold in run.folds:
        ranking = sort_voters(run.task, fold.inner, plan.voters, run.all_y_true[fold.train], plan.rank_by)
        order = ranking if plan.ties == "best" else plan.voters
        votes = np.stack([fold.votes[voter] for voter in order])
        has_votes = ~np.isnan(votes).any((0, 2))
        if has_votes.any():
            rows, active_masks = fold.test[has_votes], _mask_active_voters(membership_masks, ranking, recipe, plan)
            score_subsets = build_subset_scorer(
                votes[:, has_votes], run.all_y_true[rows], rule, credit=sample_weights[rows]
            )
            scores += score_subsets(np.column_stack([active_masks[voter] for voter in order]))
    return scores


def _mask_active_voters(
    membership_masks: dict[str, np.ndarray], ranking: list[str], recipe: Recipe, plan: FusionConfig
) -> dict[str, np.ndarray]:
    """Return each voter's mask of the subsets in which it is a member and passes `plan.best_per_features`."""
    if not plan.best_per_features:
        return membership_masks
    active_masks = {}
    member_counts: dict[str, np.ndarray | int] = {}
    for voter in ranking:
        features = recipe.recognizers[voter].features if voter in recipe.recognizers else voter
        member_counts[features] = member_counts.get(features, 0) + membership_masks[voter]
        active_masks[voter] = membership_masks[voter] & (member_counts[features] <= plan.best_per_features)
    return active_masks
