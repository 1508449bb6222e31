"""Training of the final model, with its calibration and its model card. A card holds no paths, so it can be shared."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emovote.core.probability import fit_inverse_temperature
from emovote.core.runtime.versions import get_environment_versions
from emovote.corpus.records import Corpus
from emovote.evaluation.cross_validation import FoldResult, cross_validate_and_fit, get_final_train_indices
from emovote.evaluation.experiment import Experiment
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.leakage.overlap import build_provenance
from emovote.evaluation.run import Run
from emovote.evaluation.splits import Split, exclude_test_overlap
from emovote.fusion.rules import to_log_probabilities
from emovote.inference.serialization.model_file import StoredModel
from emovote.recipes.recipe import Recipe
from emovote.training.context import TrainingContext
from emovote.training.fitted import FittedRecipe

log = logging.getLogger(__name__)


def train_model(experiment: Experiment) -> StoredModel:
    """Fit the final model, with a card that reports the cross-validation of the same recipe on the same data."""
    problem, split, base = experiment.problem, experiment.split, experiment.base
    calibration_split = _make_calibration_split(problem, split, experiment.corpora)
    (results, held_out_results), fitted = cross_validate_and_fit(problem, split, calibration_split)
    calibration = _calibrate_on_corpora(experiment, held_out_results)
    if calibration:
        fitted = fitted.with_inverse_temperature(calibration["sharpness"])
        log.info("Confidence was calibrated on %d corpora, each held out in turn.", len(calibration["left_out"]))
    train_indices = get_final_train_indices(problem.dataset, split)
    provenance = build_provenance(experiment.corpora, problem.dataset, train_indices)
    if base:
        provenance = provenance.with_base(base.model.provenance)
    card = _build_card(experiment, train_indices, fitted, results) | {"calibration": calibration}
    return StoredModel(fitted, card, provenance)


def _build_card(
    experiment: Experiment, train_indices: np.ndarray, fitted: FittedRecipe, results: Sequence[FoldResult]
) -> dict[str, Any]:
    dataset, base = experiment.problem.dataset, experiment.base
    utterances = [dataset.utterances[index] for index in train_indices]
    return {
        "corpus": experiment.name,
        "utterances": experiment.problem.task.count_targets(experiment.problem.y_true[train_indices]),
        "speakers": len({utterance.speaker for utterance in utterances} - {""}),
        "seconds": sum(dataset.recording_infos[index].seconds for index in train_indices),
        "narrowband_share": fitted.narrowband_fraction,
        "robustness": _describe_robustness(fitted.recipe),
        "left_out": len(experiment.excluded),
        "seed": experiment.problem.seed,
        "cross_validation": _summarize_run(experiment.build_run(results)) if results else None,
        "confounds": [confound.as_record() for confound in experiment.confounds],
        "base": {"name": base.name, "card": base.model.card} if base else None,
        "versions": get_environment_versions(),
    }


def _calibrate_on_corpora(experiment: Experiment, held_out_results: Sequence[FoldResult]) -> dict[str, Any] | None:
    """Return the inverse temperature that fits the held-out corpora, or None if none was held out."""
    by_fold = {
        result.fold.name: fit_fold_inverse_temperature(result.fold, experiment.problem.y_true)
        for result in held_out_results
    }
    measured = {
        int(index): inverse_temperature
        for index, inverse_temperature in by_fold.items()
        if inverse_temperature is not None
    }
    if not measured:
        return None
    return {
        "sharpness": _pool_inverse_temperatures(list(measured.values())),
        "left_out": [
            {"corpus": experiment.corpora[index].name, "sharpness": value} for index, value in measured.items()
        ],
    }


def _describe_robustness(recipe: Recipe) -> str:
    """Describe how the recipe handles noise, band-limiting and telephone audio."""
    measures = []
    if any(step.options.get("mask_noise") for step in recipe.extractors):
        measures.append("masks faint noise")
    if recipe.has_robust_recognizer:
        measures.append("learned from degraded copies to ignore noise, a lost band and the telephone")
    if recipe.augment:
        measures.append(f"was trained with copies under these effects: {', '.join(recipe.augment)}")
    if not measures:
        return "It was trained on the recordings as they are, and may be confidently wrong on noisier ones."
    return f"It {', and '.join(measures)}."


def _summarize_run(run: Run) -> dict[str, Any]:
    scores = run.metrics["systems"][run.fusions[0]]
    return run.task.select_card_metrics(scores) | {"split": run.split["words"], "by_gender": run.metrics["by_gender"]}


def _make_calibration_split(problem: TrainingContext, split: Split, corpora: Sequence[Corpus]) -> Split:
    """Build a split with one fold per corpus that shares at least two classes with the others.

    It has no folds if each corpus is a single group, because the inner folds then already hold corpora out.
    """
    groups, tests = problem.dataset.collect_field("group")[split.trainable], {}
    grouped = all(groups)
    if len(corpora) > 1 and (not grouped or len(set(groups)) > len(corpora)):
        for index, corpus in enumerate(corpora):
            members = set(corpus.utterances)
            test = split.trainable[[problem.dataset.utterances[row] in members for row in split.trainable]]
            if _can_calibrate(problem, test, split.trainable):
                tests[str(index)] = test
    return replace(split, name="corpus", test_sets=tests, grouped=grouped, dev=split.dev[:0])


def _can_calibrate(problem: TrainingContext, test: np.ndarray, trainable: np.ndarray) -> bool:
    disjoint = exclude_test_overlap(test, problem.dataset.utterances, problem.dataset.duplicate_groups)
    return problem.task.can_calibrate(problem.y_true[np.intersect1d(disjoint, trainable)], problem.y_true[test])


def fit_fold_inverse_temperature(fold: Fold, labels: np.ndarray) -> float | None:
    """Fit the first fusion's inverse temperature on the fold's accepted test utterances of trained classes."""
    probabilities, trained_classes = next(iter(fold.fused.values())), np.unique(labels[fold.train])
    is_scored = np.isin(labels[fold.test], trained_classes) & ~np.isnan(probabilities[:, 0])
    y_true = np.searchsorted(trained_classes, labels[fold.test][is_scored])
    if len(np.unique(y_true)) < 2:
        return None
    return fit_inverse_temperature(to_log_probabilities(probabilities[is_scored][:, trained_classes]), y_true)


def _pool_inverse_temperatures(by_corpus: Sequence[float]) -> float:
    """Return the median, so that no single corpus decides, after capping at 1: shared speakers inflate a value."""
    return float(np.median(np.minimum(by_corpus, 1.0)))
