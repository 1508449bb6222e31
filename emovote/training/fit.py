"""Fit a recipe to a training set. `evaluate` runs this code once per fold, and `train` once."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from emovote.core.folds import assign_folds, select_rows
from emovote.core.storage.state import find_unsaved_attributes, get_state, set_state
from emovote.pipeline.cache import compute_cache_key
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extractor import identify_segment
from emovote.recipes.recipe import BASE, BASE_RELABELLED, Step
from emovote.tasks.voter import Grouping, Voter
from emovote.training.chain import iter_classifier_inputs, subtract_speaker_means
from emovote.training.context import TrainingContext
from emovote.training.ensemble import Ensemble, Votes, fit_ensembles
from emovote.training.fitted import FittedRecipe

# Each fitted voter and its out-of-fold votes, by voter name.
FittedVoters = dict[str, tuple[Voter, np.ndarray]]

# The number of inner folds that serve as validation sets, by a recognizer's `inner`. None means all.
_VALIDATION_FOLD_COUNTS = {"folds": None, "holdout": 1, "none": 0}


@dataclass(frozen=True)
class TrainingTargets:
    """The target, inner fold index, groups and augmentation flag of each training row.

    `grouping` has the key `speakers` only for a speaker-dependent split, so that an estimator's validation set can
    include every speaker.
    """

    y_true: np.ndarray
    fold_indices: np.ndarray
    grouping: Grouping
    is_augmented: np.ndarray

    def fit_rows(self, voter: Voter, X: Any, rows: np.ndarray) -> Voter:
        """Fit `voter` to the targets at `rows`. `X` contains only those rows."""
        return voter.fit(X, self.y_true[rows], {name: values[rows] for name, values in self.grouping.items()})


class ChainFitter:
    """Fit the transforms of feature chains to the training `rows`, and collect them in `transforms` by step key."""

    def __init__(self, context: TrainingContext, rows: np.ndarray) -> None:
        self._context, self._rows = context, rows
        self.transforms: dict[str, Any] = {}

    def apply_step(self, chain: Sequence[Step], X: Any) -> Any:
        """Fit the last step of `chain` to `X` and return its output. A costly transform is cached."""
        step = chain[-1]
        if len(chain) == 1:
            return select_rows(self._context.dataset.features[step.key], self._rows)
        transform = self.transforms[step.key] = self._context.build_component(step)
        if step.traits.takes_shifts:
            return transform.fit_transform(X, shifts=self._compute_perturbations(chain[:-1], X))
        if not step.traits.costly:
            return transform.fit_transform(X)
        cache, key = self._context.resources.cache, self._build_cache_key(chain)
        entry = cache.get(step.name, key)
        if not entry:
            output = transform.fit_transform(X)
            if find_unsaved_attributes(transform):  # a plugin that cannot be serialized can still be evaluated
                return output
            entry = {"output": output, "state": get_state(transform)}
            cache.put(step.name, key, entry)
        set_state(transform, entry["state"])
        return entry["output"]

    def _compute_perturbations(self, chain: Sequence[Step], X: np.ndarray) -> np.ndarray:
        """Return the change in a fitted chain's output `X` when a sample of the training segments is degraded."""
        dataset, cache = self._context.dataset, self._context.resources.cache
        indices, degraded = dataset.sample_degraded_features(chain[0].key, self._rows)
        key = compute_cache_key(
            self._build_cache_key(chain), [identify_segment(segment) for _, segment in degraded.rows]
        )
        entry = cache.get("shifts", key)
        if not entry:
            X_degraded = degraded.load()
            for step in chain[1:]:
                X_degraded = self.transforms[step.key].transform(X_degraded)
            entry = {"shifts": X_degraded - X[indices]}
            cache.put("shifts", key, entry)
        return entry["shifts"]

    def _build_cache_key(self, chain: Sequence[Step]) -> str:
        steps = [step.get_cache_identity(self._context.resources.device) for step in chain]
        segments = [identify_segment(self._context.dataset.segments[row]) for row in self._rows]
        return compute_cache_key(steps, self._context.seed, segments)


def fit_voters(
    context: TrainingContext, train_indices: np.ndarray, voter_names: Collection[str], *, grouped: bool
) -> tuple[FittedRecipe, Votes]:
    """Fit some of a recipe's voters, without reading any utterance outside the training set.

    Parameters
    ----------
    context : TrainingContext
        The recipe, dataset, task and seed.
    train_indices : ndarray of shape (n_utterances,)
        The indices of the training utterances in the dataset.
    voter_names : collection of str
        The voters to fit.
    grouped : bool
        Whether all utterances of a group are assigned to the same inner fold.

    Returns
    -------
    fitted : FittedRecipe
        The fitted transforms and voters, without ensembles.
    oof_votes : dict of str to ndarray of shape (n_segments, n_outputs)
        Each voter's out-of-fold votes on the non-augmented segments.
    """
    dataset = context.dataset
    rows = dataset.find_rows(train_indices, include_augmented=True)
    targets, fitter = _build_training_targets(context, rows, grouped), ChainFitter(context, rows)
    results = _fit_base_voters(context, rows, targets) if BASE in voter_names else {}
    results |= _fit_recognizers(context, voter_names, rows, targets, fitter)
    is_narrowband = [
        dataset.recording_infos[index].is_narrowband for index in np.unique(dataset.utterance_indices[rows])
    ]
    voters = {name: voter for name, (voter, _) in results.items()}
    fitted = FittedRecipe(
        context.recipe, context.task, float(np.mean(is_narrowband)), fitter.transforms, voters, {}, context.base
    )
    return fitted, {name: votes for name, (_, votes) in results.items()}


def merge_partial_fits(
    context: TrainingContext, train_indices: np.ndarray, partial_fits: Sequence[tuple[FittedRecipe, Votes]]
) -> FittedRecipe:
    """Merge the results of `fit_voters` for all voters of the recipe, and fit its fusions."""
    transforms: dict[str, Any] = {}
    results: FittedVoters = {}
    for fitted, votes in partial_fits:
        transforms.update(fitted.transforms)
        results.update({name: (fitted.voters[name], votes[name]) for name in votes})
    voters = {name: results[name][0] for name in context.voter_names}
    oof_votes = {name: results[name][1] for name in context.voter_names}
    ensembles = fit_fusions(context, train_indices, oof_votes)
    return replace(partial_fits[0][0], transforms=transforms, voters=voters, ensembles=ensembles)


def fit_fusions(context: TrainingContext, train_indices: np.ndarray, oof_votes: Votes) -> dict[str, Ensemble]:
    """Fit each fusion of the recipe to the out-of-fold votes on the training utterances' segments."""
    utterance_indices = context.dataset.utterance_indices[
        context.dataset.find_rows(train_indices, include_augmented=False)
    ]
    return fit_ensembles(context.recipe, context.task, oof_votes, context.y_true[utterance_indices])


def fit_voter(
    build_voter: Callable[[], Voter], X: Any, targets: TrainingTargets, inner: str
) -> tuple[Voter, np.ndarray]:
    """Return a voter fitted to all rows, and its out-of-fold votes on the non-augmented rows.

    `inner` is "folds", "holdout" or "none". A row that is in no validation set has NaN votes.
    """
    voter = build_voter()
    if inner == "folds" and voter.can_fit_held_out(targets.y_true):
        votes = voter.fit_held_out(X, targets.y_true, targets.fold_indices)
    else:
        votes = np.full((len(X), voter.output_count), np.nan)
        for fold_index in np.unique(targets.fold_indices)[: _VALIDATION_FOLD_COUNTS[inner]]:
            train_rows = np.flatnonzero(targets.fold_indices != fold_index)
            validation_rows = np.flatnonzero(targets.fold_indices == fold_index)
            fold_voter = targets.fit_rows(build_voter(), select_rows(X, train_rows), train_rows)
            votes[validation_rows] = fold_voter.predict(select_rows(X, validation_rows))
        targets.fit_rows(voter, X, np.arange(len(X)))
    return voter, voter.calibrate_votes(votes[~targets.is_augmented], targets.y_true[~targets.is_augmented])


def _fit_recognizers(
    context: TrainingContext,
    voter_names: Collection[str],
    rows: np.ndarray,
    targets: TrainingTargets,
    fitter: ChainFitter,
) -> FittedVoters:
    recipe, dataset, results = context.recipe, context.dataset, {}
    for name, X in iter_classifier_inputs(recipe, voter_names, fitter.apply_step):
        if recipe.speaker_normalization:
            utterance_indices = dataset.utterance_indices[rows]
            speakers = dataset.collect_field("speaker")[utterance_indices]
            X = subtract_speaker_means(X, speakers, targets.is_augmented, utterance_indices)
        results[name] = fit_voter(partial(context.build_voter, name), X, targets, recipe.recognizers[name].inner)
    return results


def _fit_base_voters(context: TrainingContext, rows: np.ndarray, targets: TrainingTargets) -> FittedVoters:
    if context.base is None:
        return {}
    dataset, base_voter = context.dataset, context.build_voter(BASE)
    utterance_indices = dataset.utterance_indices[rows]
    speakers = dataset.collect_field("speaker")[utterance_indices]
    logits = context.base.compute_base_logits(
        context.recipe, dataset.select_features(rows), speakers, utterance_indices
    )
    return {
        BASE: (base_voter, base_voter.predict(logits[~targets.is_augmented])),  # no parameters, so no inner folds
        BASE_RELABELLED: fit_voter(partial(context.build_voter, BASE_RELABELLED), logits, targets, "folds"),
    }


def _build_training_targets(context: TrainingContext, rows: np.ndarray, grouped: bool) -> TrainingTargets:
    """Assign inner folds by utterance, so that an utterance's segments and augmented samples are in one fold."""
    dataset, utterance_indices = context.dataset, context.dataset.utterance_indices[rows]
    train_indices, inverse = np.unique(utterance_indices, return_inverse=True)
    y_true = context.y_true[train_indices]
    context.task.validate_training_targets(y_true)
    groups = _assign_inner_groups(dataset, train_indices, grouped)
    fold_indices = assign_folds(context.task.assign_strata(y_true), groups, context.recipe.inner_folds, context.seed)
    grouping = {"groups": groups[inverse]}
    if not grouped:
        grouping["speakers"] = dataset.collect_field("speaker")[utterance_indices]
    return TrainingTargets(y_true[inverse], fold_indices[inverse], grouping, dataset.is_augmented[rows])


def _assign_inner_groups(dataset: Dataset, train_indices: np.ndarray, grouped: bool) -> np.ndarray:
    """Return each utterance's group index if `grouped` and there are several groups, else its recording's index."""
    _, first_indices, inverse = np.unique(
        dataset.duplicate_groups[train_indices], return_index=True, return_inverse=True
    )
    recording_indices = first_indices[inverse]
    groups = np.unique(dataset.collect_field("group")[train_indices], return_inverse=True)[1][recording_indices]
    return groups if grouped and len(np.unique(groups)) > 1 else recording_indices
