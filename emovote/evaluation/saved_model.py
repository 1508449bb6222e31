"""Evaluation of a saved model on a corpus, without training."""

import os
from dataclasses import replace

import numpy as np

from emovote.audio.copies import find_copies
from emovote.audio.segmentation.segments import stack_signatures
from emovote.core.errors import EmovoteError
from emovote.core.folds import group_indices_by_value
from emovote.core.runtime.process import limit_blas_threads
from emovote.core.runtime.versions import get_environment_versions
from emovote.core.text import format_count
from emovote.corpus.records import Corpus, DataIssue
from emovote.evaluation.cross_validation import FoldResult, compute_costs, predict_test_set
from emovote.evaluation.dataset_builder import build_dataset, list_test_notes
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.leakage.confounds import validate_confounds
from emovote.evaluation.leakage.overlap import describe_split, detect_overlap, identify_dataset
from emovote.evaluation.run import Run
from emovote.evaluation.splits import exclude_test_overlap
from emovote.inference.aggregation import Aggregator
from emovote.inference.baseline.reference import ReferenceScores
from emovote.inference.formatting import OutputFormatter
from emovote.inference.prediction import BaselineKind, Prediction
from emovote.inference.predictor import MAIN_HEAD, SegmentPrediction
from emovote.inference.serialization.model_file import StoredModel
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import Resources
from emovote.training.fitted import FittedRecipe


def evaluate_saved_model(
    model: StoredModel, name: str, aggregator: Aggregator, corpus: Corpus, resources: Resources
) -> Run:
    fitted, recipe, formatter = model.fitted, model.fitted.recipe, aggregator.formatter
    task = replace(fitted.task, names=formatter.names)
    corpus = task.select_scorable_subset(_select_test_partition(corpus), name)
    extraction = Extraction.from_steps(
        recipe.segmentation, fitted.variant_selector, recipe.extractors, resources, cached=True
    )
    dataset, excluded = build_dataset([corpus], extraction)
    estimator, notes = aggregator.baseline_estimator, []
    if estimator and estimator.reference_scores:
        dataset, issues = _exclude_reference(dataset, estimator.reference_scores)
        excluded += issues
        if issues:
            notes.append(f"Not scored: {format_count(len(issues), 'utterance')} with audio that is in the baseline.")
    test_indices = np.arange(len(dataset.utterances))
    with limit_blas_threads():
        result = predict_test_set(fitted, dataset, test_indices)
        fold = replace(result.fold, inner=fitted.create_empty_outputs().votes, best=fitted.primary_ensemble.best_voter)
        fold = _apply_prior(fold, formatter)
        corrected = _correct_utterances(fitted, dataset, result, aggregator) if estimator else {}
    seen, overlap_description = detect_overlap(model.provenance, [corpus], dataset, test_indices)
    description = f"the saved model {name}; {overlap_description}"
    notes += [*list_test_notes(dataset, [fold]), *corpus.notes, *formatter.list_notes()]
    if corrected:
        fusion, probabilities = next(iter(fold.fused.items()))
        probabilities = probabilities.copy()
        probabilities[list(corrected)] = [list(row.probabilities.values()) for row in corrected.values()]
        fold = replace(fold, fused=fold.fused | {fusion: probabilities})
        description += f"; with a speaker baseline ({formatter.describe_baseline(corrected.values())})"
        notes.append(
            f"A speaker baseline corrected {len(corrected)} of {len(test_indices)} test utterances, in {fusion} only. "
            'The other systems have none. For a score without it, pass `baseline="none"`.'
        )
    confounds = validate_confounds(
        dataset, [corpus], task.assign_strata(task.encode_targets(dataset.utterances)), fold.train
    )
    return Run(
        corpus=corpus.name,
        task=task,
        recipe=recipe.to_dict(),
        split=describe_split("model", description, seen, fitted.normalizes_speakers),
        seed=model.card["seed"],
        utterances=list(dataset.utterances),
        folds=[fold],
        left_out=excluded,
        notes=notes,
        confounds=[confound.as_record() for confound in confounds],
        costs=compute_costs(recipe, dataset, [result]),
        versions=get_environment_versions(),
        known_corpora=list(filter(None, [identify_dataset(corpus)])),
    )


def _select_test_partition(corpus: Corpus) -> Corpus:
    """Restrict a corpus with official partitions to its test partition, or else to its dev partition."""
    if not corpus.has_partitions:
        return corpus
    partition = "test" if any(utterance.fold == "test" for utterance in corpus.utterances) else "dev"
    utterances = [utterance for utterance in corpus.utterances if utterance.fold == partition]
    return replace(
        corpus, utterances=utterances, notes=[*corpus.notes, f"Only the corpus's {partition} part was scored."]
    )


def _exclude_reference(dataset: Dataset, scores: ReferenceScores) -> tuple[Dataset, list[DataIssue]]:
    """Remove the utterances that are in the baseline, duplicate one that is, or overlap one in their file."""
    count = len(scores.reference.utterances)
    utterances = [
        replace(utterance, file=os.path.realpath(utterance.file) if utterance.audio is None else f"embedded {index}")
        for index, utterance in enumerate([*scores.reference.utterances, *dataset.utterances])
    ]
    duplicate_groups = find_copies(stack_signatures([*scores.recording_infos, *dataset.recording_infos]))
    kept = exclude_test_overlap(np.arange(count), utterances, duplicate_groups) - count
    if not len(kept):
        raise EmovoteError(f"Every test utterance is in `baseline` ({scores.reference}), so none is left to score.")
    issues = [
        DataIssue(dataset.utterances[index].file, "in the baseline", "its audio, or a duplicate, is in the baseline")
        for index in np.setdiff1d(np.arange(len(dataset.utterances)), kept)
    ]
    return dataset.extract_subset(dataset.extraction.variant_selector, kept) if issues else dataset, issues


def _correct_utterances(
    fitted: FittedRecipe, dataset: Dataset, result: FoldResult, aggregator: Aggregator
) -> dict[int, Prediction]:
    """Return the predictions of the utterances that get a baseline, by index. They equal those of `predict`."""
    utterance_indices = result.segment_indices["test"].utterance_indices
    if not len(utterance_indices):
        return {}
    fused, predictions = fitted.fuse_votes(result.outputs["test"].votes), {}
    for index, rows in group_indices_by_value(utterance_indices).items():
        infos = filter(fitted.variant_selector.select_variants, dataset.recording_infos[index].segments)
        segments = [SegmentPrediction(info, {MAIN_HEAD: fused[[row]]}) for info, row in zip(infos, rows, strict=True)]
        scores, baseline = aggregator.pool_segments(dataset.utterances[index], segments)
        if baseline != BaselineKind.NONE:
            prediction = Prediction("", baseline=baseline)
            predictions[index] = aggregator.formatter.fill_outputs(prediction, scores[MAIN_HEAD][0])
    return predictions


def _apply_prior(fold: Fold, formatter: OutputFormatter) -> Fold:
    """Apply the class subset and the prior of `formatter` to all probabilities of `fold`."""

    def adjust_outputs(by_system: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {system: formatter.apply_prior(outputs) for system, outputs in by_system.items()}

    segments = {
        name: segments | {"probabilities": formatter.apply_prior(segments["probabilities"])}
        for name, segments in fold.segments.items()
    }
    return replace(
        fold,
        inner=adjust_outputs(fold.inner),
        votes=adjust_outputs(fold.votes),
        fused=adjust_outputs(fold.fused),
        segments=segments,
    )
