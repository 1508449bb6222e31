"""Feature-group ablation: the test score of a recognizer that is retrained without one group of statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from emovote.analysis.explanation.prosodic_statistics import FEATURE_GROUPS, extract_dataset, list_group_columns
from emovote.analysis.significance import SIGNIFICANCE_LEVEL, ResamplingGroups, compute_jackknife
from emovote.corpus.records import Utterance
from emovote.evaluation.cross_validation import cross_validate
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.run import Run
from emovote.evaluation.splits import Split
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import Resources
from emovote.pipeline.variants import TrainingVariants
from emovote.recipes.recipe import Recipe, Recognizer, Step
from emovote.training.context import TrainingContext

_ALL = "all"
# The feature groups that each variant keeps.
_GROUPS_BY_VARIANT = {
    _ALL: list(FEATURE_GROUPS),
    **{f"without {group}": [other for other in FEATURE_GROUPS if other != group] for group in FEATURE_GROUPS},
    **{f"only {group}": [group] for group in FEATURE_GROUPS},
}


@dataclass(frozen=True)
class AblationResult:
    """Ablation of one feature `group` from one `recognizer`.

    Attributes
    ----------
    score, without, alone : float
        The test score with all groups, without this group, and with only this group.
    loss, low, high, p : float
        `score - without`, its 95% interval and its p-value, corrected for all ablations of the run.
    clear : bool
        Whether `loss` is significant at the 5% level.
    """

    recognizer: str
    group: str
    score: float
    without: float
    alone: float
    loss: float
    low: float
    high: float
    p: float
    clear: bool


def supports_ablation(recognizer: Recognizer) -> bool:
    """Return whether the recognizer's columns belong to one group each. Spectral features mix all groups."""
    return recognizer.chain[0].name == "prosody"


def run_ablations(
    run: Run, recipe: Recipe, utterances: Sequence[Utterance], resources: Resources
) -> list[AblationResult]:
    """Retrain on the run's folds, in every repeat. `utterances` are the run's, with their current paths."""
    names = [name for name, recognizer in recipe.recognizers.items() if supports_ablation(recognizer)]
    variants = _build_ablation_recipe(recipe, names)
    forms = TrainingVariants.from_recipe(variants, len(utterances))
    extraction = Extraction.from_steps(variants.segmentation, forms, variants.extractors, resources, cached=True)
    dataset, resampling_groups = (
        extract_dataset(utterances, extraction).preload(),
        ResamplingGroups.from_utterances(utterances),
    )
    folds = []
    for repeat in run.repeats:
        results = cross_validate(TrainingContext(variants, dataset, run.task, repeat.seed), _reconstruct_split(repeat))
        folds += [result.fold for result in results]
    test_indices = np.concatenate([fold.test for fold in folds])
    test_counts = np.bincount(resampling_groups.indices[test_indices], minlength=resampling_groups.count)
    losses = []
    for name in names:
        statistics = {
            variant: _compute_statistics(run, folds, f"{name} {variant}", resampling_groups)
            for variant in _GROUPS_BY_VARIANT
        }
        losses += [
            _estimate_loss(run, name, group, statistics, test_counts, len(names) * len(FEATURE_GROUPS))
            for group in FEATURE_GROUPS
        ]
    return losses


def _compute_statistics(
    run: Run, folds: Sequence[Fold], recognizer: str, resampling_groups: ResamplingGroups
) -> np.ndarray:
    """Return each group's sufficient statistics, averaged over the repeats so that repeats add no speakers."""
    test = np.concatenate([fold.test for fold in folds])
    outputs = np.concatenate([fold.votes[recognizer] for fold in folds])
    totals = run.task.compute_statistics(
        run.all_y_true[test], outputs, resampling_groups.indices[test], resampling_groups.count
    )
    return totals / len(run.repeats)


def _estimate_loss(
    run: Run,
    recognizer: str,
    group: str,
    statistics: Mapping[str, np.ndarray],
    test_counts: np.ndarray,
    comparison_count: int,
) -> AblationResult:
    def compute_loss(pairs: np.ndarray) -> np.ndarray:
        return run.task.score_statistics(pairs[..., 0, :]) - run.task.score_statistics(pairs[..., 1, :])

    variants = [statistics[_ALL], statistics[f"without {group}"], statistics[f"only {group}"]]
    score, without, alone = (float(run.task.score_statistics(by_group.sum(0))) for by_group in variants)
    estimate = compute_jackknife(compute_loss, np.stack(variants[:2], axis=1), test_counts, 1 / comparison_count)
    loss, low, high, p = map(float, (estimate.values, estimate.low, estimate.high, estimate.p))
    return AblationResult(recognizer, group, score, without, alone, loss, low, high, p, clear=p <= SIGNIFICANCE_LEVEL)


def _reconstruct_split(run: Run) -> Split:
    trainable = np.unique(np.concatenate([fold.train for fold in run.folds]))
    groups = np.array([utterance.group for utterance in run.utterances], object)
    is_group_disjoint = all(set(groups[fold.train]).isdisjoint(groups[fold.test]) for fold in run.folds)
    tests = {fold.name: fold.test for fold in run.folds}
    return Split(
        run.split["name"], run.split["words"], tests, trainable, grouped=is_group_disjoint and all(groups[trainable])
    )


def _build_ablation_recipe(recipe: Recipe, names: Sequence[str]) -> Recipe:
    """Build one recipe, without fusions, that holds every variant of every recognizer in `names`."""
    recognizers = {}
    for variant in _GROUPS_BY_VARIANT:
        for name in names:
            recognizers[f"{name} {variant}"] = _select_columns(recipe.recognizers[name], variant)
    return replace(recipe, recognizers=recognizers, fusions={}, base_inputs={})


def _select_columns(recognizer: Recognizer, variant: str) -> Recognizer:
    """Insert a column selector directly after the extractor, before a transform can mix the columns."""
    extractor, *transforms = recognizer.chain
    selector = _ColumnSelectorStep(
        f"{extractor.key} {variant}", "columns", {"columns": list_group_columns(_GROUPS_BY_VARIANT[variant])}
    )
    refitted = [replace(step, key=f"{step.key} {variant}") for step in transforms]
    return replace(recognizer, chain=(extractor, selector, *refitted))


class _ColumnSelector(TransformerMixin, BaseEstimator):
    def __init__(self, *, columns: list[int]) -> None:
        self.columns = columns

    def fit(self, X: np.ndarray, y: Any = None) -> "_ColumnSelector":
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return X.take(self.columns, axis=1)


class _ColumnSelectorStep(Step):
    """A step whose component is not in the registry, because no recipe file names it."""

    @property
    def component_class(self) -> Any:
        return _ColumnSelector
