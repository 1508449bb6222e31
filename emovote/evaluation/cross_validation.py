"""Cross-validation: fit a recipe on each fold's training set, and predict its test set as `predict` would.

A parallel task fits a subset of one fold's recognizers, so there can be more tasks than folds.
"""

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.splits import Split, exclude_test_overlap
from emovote.inference.aggregation import find_rejection, pool_scores_by_utterance
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.resources import ExecutionMode
from emovote.recipes.recipe import BASE, BASE_VOTERS, Recipe
from emovote.training.chain import partition_voters
from emovote.training.context import TrainingContext
from emovote.training.ensemble import Ensemble, Votes
from emovote.training.fit import fit_fusions, fit_voters, merge_partial_fits
from emovote.training.fitted import FittedRecipe, RecognizerOutputs

_MAX_ROWS_FOR_THREADS = 1000


@dataclass(frozen=True)
class _SegmentIndex:
    """Each predicted segment's duration and its utterance's index in the test set, and the rejections by id."""

    durations_s: np.ndarray
    utterance_indices: np.ndarray
    rejections: dict[str, str]


@dataclass(frozen=True)
class FoldResult:
    """A finished `fold`, with the per-segment `outputs` that a sweep reuses.

    `outputs` and `segment_indices` are keyed by partition: "test", and "dev" if the split has one. `outputs` also has
    the out-of-fold votes, under "inner".
    """

    recipe: Recipe
    fold: Fold
    dev: Fold | None
    outputs: Mapping[str, RecognizerOutputs]
    segment_indices: Mapping[str, _SegmentIndex]


@dataclass(frozen=True)
class _FoldPlan:
    """The utterance indices to fit on, and those to predict by partition. The final model predicts none."""

    name: str
    train: np.ndarray
    grouped: bool
    held_out: dict[str, np.ndarray]


# The `outputs`, `segment_indices` and `fold.kept` of a `FoldResult`, for a subset of the recognizers.
_PartialResult = tuple[Mapping[str, RecognizerOutputs], Mapping[str, _SegmentIndex], dict[str, list[str]]]


def cross_validate(problem: TrainingContext, split: Split, previous: Sequence[FoldResult] = ()) -> list[FoldResult]:
    """Fit and test every fold. Unchanged recognizers reuse `previous` results of the same data, split and seed."""
    plans = _plan_folds(problem.dataset, split)
    unchanged = _list_unchanged_recognizers(problem.recipe, previous[0].recipe) if previous else []
    results_by_fold = _run_tasks(problem, plans, [name for name in problem.voter_names if name not in unchanged])
    if unchanged:
        for partial_results, result in zip(results_by_fold, previous, strict=True):
            partial_results.insert(0, (result.outputs, result.segment_indices, result.fold.kept))
    return [_assemble_fold(problem, plan, results) for plan, results in zip(plans, results_by_fold, strict=True)]


def cross_validate_and_fit(problem: TrainingContext, *splits: Split) -> tuple[list[list[FoldResult]], FittedRecipe]:
    """Return each split's results and the final model, whose tasks run on otherwise idle cores.

    The final model is for new speakers, so its inner folds are grouped whatever the splits are.
    """
    train = get_final_train_indices(problem.dataset, splits[0])
    final_plan = _FoldPlan("final", train, grouped=all(problem.dataset.collect_field("group")[train]), held_out={})
    plans_by_split = [_plan_folds(problem.dataset, split) for split in splits]
    all_plans = [final_plan, *(plan for plans in plans_by_split for plan in plans)]
    results = iter(_run_tasks(problem, all_plans, problem.voter_names))
    fitted = merge_partial_fits(problem, train, next(results))
    return [[_assemble_fold(problem, plan, next(results)) for plan in plans] for plans in plans_by_split], fitted


def get_final_train_indices(dataset: Dataset, split: Split) -> np.ndarray:
    """Return `split.trainable` without the duplicates of utterances outside it."""
    held_out = np.setdiff1d(np.arange(len(dataset.utterances)), split.trainable)
    return exclude_test_overlap(held_out, dataset.utterances, dataset.duplicate_groups)


def predict_test_set(fitted: FittedRecipe, dataset: Dataset, test_indices: np.ndarray) -> FoldResult:
    """Predict `test_indices` with an already fitted recipe, as a fold that has no training set."""
    outputs, segment_index = _predict_segments(fitted, dataset, test_indices)
    fold = _fuse_outputs(Fold("test", test_indices[:0], test_indices, {}, {}), outputs, segment_index, fitted.ensembles)
    return FoldResult(fitted.recipe, fold, None, {"test": outputs}, {"test": segment_index})


def compute_costs(recipe: Recipe, dataset: Dataset, results: Sequence[FoldResult]) -> dict[str, dict[str, float]]:
    """Return the CPU seconds per second of audio, by recognizer and step."""
    audio_seconds = sum(result.segment_indices["test"].durations_s.sum() for result in results)
    costs = Counter(dataset.costs)
    for result in results:
        costs.update({key: seconds / audio_seconds for key, seconds in result.outputs["test"].elapsed_seconds.items()})
    step_keys = {
        name: [step.key for step in (*recognizer.chain, recognizer.classifier)]
        for name, recognizer in recipe.recognizers.items()
    }
    if recipe.base_inputs:
        for name in BASE_VOTERS:
            step_keys[name] = [*(step.key for step in recipe.base_inputs.values()), BASE]
    return {name: {key: float(costs[key]) for key in keys} for name, keys in step_keys.items()}


def _plan_folds(dataset: Dataset, split: Split) -> list[_FoldPlan]:
    plans = []
    for name, test in split.test_sets.items():
        disjoint = exclude_test_overlap(np.union1d(test, split.dev), dataset.utterances, dataset.duplicate_groups)
        held_out = {"test": test, "dev": split.dev} if split.has_dev else {"test": test}
        plans.append(_FoldPlan(name, np.intersect1d(disjoint, split.trainable), split.grouped, held_out))
    return plans


def _list_unchanged_recognizers(recipe: Recipe, previous: Recipe) -> list[str]:
    if (
        recipe.has_telephone_augmentation != previous.has_telephone_augmentation
    ):  # different utterances are then rejected
        return []
    shared = [name for name in recipe.recognizers if name in previous.recognizers]
    return [name for name in shared if recipe.get_recognizer_signature(name) == previous.get_recognizer_signature(name)]


def _run_tasks(problem: TrainingContext, plans: Sequence[_FoldPlan], voters: Collection[str]) -> list[list[Any]]:
    """Fit `voters` under each plan, and return the tasks' results by plan."""
    resources, mode = problem.resources, _choose_parallel_mode(problem)
    separate_groups = partition_voters(problem.recipe, voters)
    single_group = [list(voters)] if voters else []
    # Each task in another process copies the corpus's lists, so folds are split only in the last round, where workers
    # would otherwise idle.
    is_copied = mode == "processes" and not resources.scheduler
    unsplit_count = len(plans) - len(plans) % resources.jobs if is_copied else 0
    groups_by_plan = [single_group if index < unsplit_count else separate_groups for index in range(len(plans))]
    tasks = []
    for plan, groups in zip(plans, groups_by_plan, strict=True):
        tasks += [(_fit_and_predict, problem.select_voter_features(group), group, plan) for group in groups]
    results = iter(resources.map(operator.call, tasks, mode, "Training"))
    return [list(islice(results, len(groups))) for groups in groups_by_plan]


def _choose_parallel_mode(problem: TrainingContext) -> ExecutionMode:
    """Prefer threads, which start quickly and share memory, unless the set is large: SciPy's solvers hold the GIL."""
    if problem.recipe.has_exclusive_classifier:
        return "alone"
    return "processes" if len(problem.dataset.segments) > _MAX_ROWS_FOR_THREADS else "threads"


def _fit_and_predict(
    problem: TrainingContext, voters: Sequence[str], plan: _FoldPlan
) -> _PartialResult | tuple[FittedRecipe, Votes]:
    fitted, inner_votes = fit_voters(problem, plan.train, voters, grouped=plan.grouped)
    if not plan.held_out:
        return fitted, inner_votes
    outputs, segment_indices = {"inner": RecognizerOutputs(dict(inner_votes))}, {}
    for partition, indices in plan.held_out.items():
        outputs[partition], segment_indices[partition] = _predict_segments(fitted, problem.dataset, indices)
    return outputs, segment_indices, fitted.kept_features


def _predict_segments(
    fitted: FittedRecipe, dataset: Dataset, test: np.ndarray
) -> tuple[RecognizerOutputs, _SegmentIndex]:
    spans = [span for index in test for span in dataset.recording_infos[index].segments]
    if any(
        fitted.variant_selector.select_variants(span) != dataset.extraction.variant_selector.select_variants(span)[:1]
        for span in spans
    ):
        dataset, test = dataset.extract_subset(fitted.variant_selector, test), np.arange(len(test))
    speech_seconds = np.bincount(
        dataset.utterance_indices, dataset.seconds * ~dataset.is_augmented, len(dataset.utterances)
    )
    rejections = {index: find_rejection(dataset.recording_infos[index], float(speech_seconds[index])) for index in test}
    rows = dataset.find_rows(np.array([index for index in test if not rejections[index]]), include_augmented=False)
    utterance_indices = dataset.utterance_indices[rows]
    if len(rows):
        outputs = fitted.run_recognizers(
            dataset.select_features(rows), dataset.collect_field("speaker")[utterance_indices], utterance_indices
        )
    else:
        outputs = fitted.create_empty_outputs()
    reasons = {dataset.utterances[index].id: str(rejection) for index, rejection in rejections.items() if rejection}
    return outputs, _SegmentIndex(dataset.seconds[rows], np.searchsorted(test, utterance_indices), reasons)


def _assemble_fold(problem: TrainingContext, plan: _FoldPlan, partial_results: Sequence[_PartialResult]) -> FoldResult:
    """Merge the results of a fold's tasks and fit its fusions. A recognizer's last result overrides earlier ones."""
    result_by_voter = {name: result for result in partial_results for name in result[0]["inner"].votes}
    outputs = {partition: RecognizerOutputs() for partition in ("inner", *plan.held_out)}
    kept_features = {}
    for name in problem.voter_names:
        voter_outputs, segment_indices, voter_features = result_by_voter[name]
        for partition, merged in outputs.items():
            merged.copy_recognizer(name, voter_outputs[partition])
        if name in voter_features:
            kept_features[name] = voter_features[name]
    for task_outputs, _, _ in partial_results:  # a reused result also has the timings of steps that were fitted again
        outputs["test"].elapsed_seconds |= task_outputs["test"].elapsed_seconds
    ensembles = fit_fusions(problem, plan.train, outputs["inner"].votes)
    inner_votes = _aggregate_inner_votes(problem.dataset, plan.train, outputs["inner"].votes)
    fold = Fold(plan.name, plan.train, plan.held_out["test"], inner_votes, {}, kept=kept_features)
    fold, dev = _fuse_outputs(fold, outputs["test"], segment_indices["test"], ensembles), None
    if "dev" in plan.held_out:
        dev = Fold("dev", plan.train[:0], plan.held_out["dev"], {}, {})
        dev = _fuse_outputs(dev, outputs["dev"], segment_indices["dev"], ensembles)
    return FoldResult(problem.recipe, fold, dev, outputs, segment_indices)


def _aggregate_inner_votes(dataset: Dataset, train: np.ndarray, inner_votes: Votes) -> dict[str, np.ndarray]:
    rows = dataset.find_rows(train, include_augmented=False)
    durations_s, indices = dataset.seconds[rows], np.searchsorted(train, dataset.utterance_indices[rows])
    return {
        name: pool_scores_by_utterance(votes, durations_s, indices, len(train)) for name, votes in inner_votes.items()
    }


def _fuse_outputs(
    fold: Fold, outputs: RecognizerOutputs, index: _SegmentIndex, ensembles: Mapping[str, Ensemble]
) -> Fold:
    """Return `fold` with its test outputs. Each segment is fused, and then an utterance's segments are aggregated."""
    test_count = len(fold.test)

    def aggregate_segments(values: np.ndarray) -> np.ndarray:
        return pool_scores_by_utterance(values, index.durations_s, index.utterance_indices, test_count)

    fusions = {f"fusion:{name}": ensemble for name, ensemble in ensembles.items()}
    windows = {
        name: {
            "probabilities": np.concatenate([outputs.votes[name][:0], *by_segment]),
            "counts": np.bincount(np.repeat(index.utterance_indices, list(map(len, by_segment))), minlength=test_count),
        }
        for name, by_segment in outputs.window_votes.items()
    }
    return replace(
        fold,
        votes={name: aggregate_segments(votes) for name, votes in outputs.votes.items()},
        fused={name: aggregate_segments(ensemble.fuse(outputs.votes)) for name, ensemble in fusions.items()},
        panels={name: ensemble.weights for name, ensemble in fusions.items()},
        segments=windows,
        refusals=index.rejections,
        margins=next((ensemble.interval_half_widths for ensemble in ensembles.values()), None),
    )
