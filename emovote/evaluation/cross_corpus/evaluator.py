"""Cross-corpus evaluation. Each corpus is extracted once, and one fit serves all cells of its matrix row."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.corpus.records import Corpus, Utterance
from emovote.evaluation.cross_corpus.matrix import POOLED_ROW_NAME, Matrix, MatrixCell
from emovote.evaluation.cross_validation import cross_validate_and_fit, get_final_train_indices, predict_test_set
from emovote.evaluation.dataset_builder import make_ids_unique, make_unique_names
from emovote.evaluation.experiment import Experiment, PretrainedModel, prepare_experiment
from emovote.evaluation.held_out_votes import Fold, HeldOutVotes
from emovote.evaluation.leakage.overlap import (
    SPEAKER_OVERLAP_DESCRIPTIONS,
    SpeakerOverlap,
    build_provenance,
    describe_split,
    detect_overlap,
)
from emovote.evaluation.run import Run
from emovote.evaluation.splits import NO_SPLIT, SPLITS, Split, SplitOptions, exclude_test_overlap, validate_split
from emovote.inference.serialization.provenance import Provenance
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.resources import ExecutionMode, Resources
from emovote.pipeline.variants import TrainingVariants
from emovote.recipes.recipe import Recipe
from emovote.tasks import Task, infer_task_class
from emovote.training.fitted import FittedRecipe

log = logging.getLogger(__name__)

_DIAGONAL_SPLITS = [split for split in SPLITS if split != "corpus"]


@dataclass(frozen=True)
class _MatrixRow:
    """One model per seed, with the `utterances` that they were trained on."""

    name: str
    models: Sequence[FittedRecipe]
    utterances: Sequence[Utterance]
    provenance: Provenance

    @classmethod
    def from_experiments(cls, name: str, models: Sequence[FittedRecipe], experiments: Sequence[Experiment]) -> Self:
        utterances = [utterance for experiment in experiments for utterance in _list_train_utterances(experiment)]
        # Provenances are merged in the same way as a base model's.
        provenance = reduce(Provenance.with_base, map(_build_train_provenance, experiments))
        base = experiments[0].base
        return cls(name, models, utterances, provenance.with_base(base.model.provenance) if base else provenance)


def evaluate_cross_corpus(
    corpora: Sequence[Corpus],
    recipe: Recipe,
    resources: Resources,
    protocol: SplitOptions,
    base: PretrainedModel | None,
) -> Matrix:
    """Cross-validate on each corpus, and test its model, and that of all other corpora pooled, on each corpus."""
    names = make_unique_names(corpora)
    corpora = [replace(corpus, name=name) for corpus, name in zip(make_ids_unique(corpora), names, strict=True)]
    _validate_corpora(corpora, protocol)
    experiments = [prepare_experiment([corpus], recipe, resources, protocol, base=base) for corpus in corpora]
    cells, notes, confounds = [], [], []
    for index, experiment in enumerate(experiments):
        run, row = _fit_corpus_row(experiment)
        off_diagonal = _evaluate_cells(row, _list_others(experiments, experiment))
        cells += [*off_diagonal[:index], MatrixCell.from_run(row.name, run), *off_diagonal[index:]]
        notes += [f"{row.name}: {note}" for note in run.notes]
        for confound in experiment.confounds:
            confounds.append(replace(confound, corpus=confound.corpus or row.name).as_record())
    if len(experiments) > 2:  # with two corpora, the pooled row would repeat the other corpus's row
        for experiment in experiments:
            cells += _evaluate_cells(_fit_pooled_row(_list_others(experiments, experiment)), [experiment])
    return Matrix(experiments[0].problem.task, recipe.name, protocol.seed, protocol.repeats, cells, notes, confounds)


def _validate_corpora(corpora: Sequence[Corpus], protocol: SplitOptions) -> None:
    """Validate every corpus before any features are extracted."""
    if protocol.split not in (None, *_DIAGONAL_SPLITS):
        raise make_unknown_name_error("split for the diagonal", str(protocol.split), _DIAGONAL_SPLITS)
    infer_task_class(corpora).align_corpora(corpora)
    for corpus in corpora:
        try:
            validate_split(protocol, corpus.utterances, corpus.grouping)
        except EmovoteError as error:
            raise EmovoteError(f"{corpus.name}: {error}") from None


def _list_others(experiments: Sequence[Experiment], experiment: Experiment) -> list[Experiment]:
    return [other for other in experiments if other is not experiment]


def _fit_corpus_row(experiment: Experiment) -> tuple[Run, _MatrixRow]:
    """Return the run that `evaluate` gives for one corpus, and the models that `train` gives."""
    log.info("Training on %s.", experiment.name)
    by_repeat, models = [], []
    for repeat in experiment.list_repeats():
        (results,), model = cross_validate_and_fit(repeat.problem, repeat.split)
        by_repeat.append(results)
        models.append(model)
    return experiment.build_run(*by_repeat), _MatrixRow.from_experiments(experiment.name, models, [experiment])


def _fit_pooled_row(experiments: Sequence[Experiment]) -> _MatrixRow:
    """Train on several corpora pooled. Their features are already cached."""
    log.info("Training on %s.", " + ".join(experiment.name for experiment in experiments))
    first = experiments[0]
    utterances = [utterance for experiment in experiments for utterance in _list_train_utterances(experiment)]
    extraction = replace(
        first.problem.dataset.extraction, variant_selector=TrainingVariants(first.problem.recipe.augment)
    )
    dataset = Dataset.extract(utterances, extraction).preload()
    problem = replace(
        first.problem, dataset=dataset, task=first.problem.task.from_utterances(POOLED_ROW_NAME, dataset.utterances)
    )
    split = Split(NO_SPLIT, "no test", {}, np.arange(len(dataset.utterances)), grouped=False)
    models = [cross_validate_and_fit(replace(problem, seed=seed), split)[1] for seed in first.protocol.seeds]
    return _MatrixRow.from_experiments(POOLED_ROW_NAME, models, experiments)


def _evaluate_cells(row: _MatrixRow, test_experiments: Sequence[Experiment]) -> list[MatrixCell]:
    problem = test_experiments[0].problem
    mode: ExecutionMode = "alone" if problem.recipe.has_exclusive_classifier else "threads"
    return problem.resources.map(
        _evaluate_cell, [(row, experiment) for experiment in test_experiments], mode, "Testing"
    )


def _list_train_utterances(experiment: Experiment) -> list[Utterance]:
    """Return all utterances of the corpus, or those of its official train partition."""
    dataset = experiment.problem.dataset
    return [dataset.utterances[index] for index in get_final_train_indices(dataset, experiment.split)]


def _build_train_provenance(experiment: Experiment) -> Provenance:
    dataset = experiment.problem.dataset
    return build_provenance(experiment.corpora, dataset, get_final_train_indices(dataset, experiment.split))


def _evaluate_cell(row: _MatrixRow, experiment: Experiment) -> MatrixCell:
    """Test on the diagonal cell's utterances, except for the row's training recordings and classes that it lacks."""
    dataset = experiment.problem.dataset
    diagonal_indices = np.sort(np.concatenate(list(experiment.split.test_sets.values())))
    is_seen = _mask_seen_utterances(row, dataset)
    unseen_indices = diagonal_indices[~is_seen[diagonal_indices]]
    duplicate_count = len(diagonal_indices) - len(unseen_indices)
    if not len(unseen_indices):
        return MatrixCell(row.name, experiment.name, "all its recordings were SEEN in training", copies=duplicate_count)
    try:
        task, utterances, test_indices = _select_shared_labels(row, experiment, unseen_indices)
    except EmovoteError as error:
        return MatrixCell(row.name, experiment.name, str(error).removesuffix("."), copies=duplicate_count)
    seen, description = _detect_speaker_overlap(row, experiment, test_indices, is_seen)
    split = describe_split("test", description, seen, row.models[0].normalizes_speakers)
    folds, *later_folds = ([_predict_cell(model, task, dataset, test_indices)] for model in row.models)
    run = HeldOutVotes(experiment.name, task, {}, split, 0, utterances, folds, later_folds=later_folds)
    return MatrixCell.from_run(row.name, run, duplicate_count)


def _mask_seen_utterances(row: _MatrixRow, dataset: Dataset) -> np.ndarray:
    """Mask the duplicates of the row's utterances, and the utterances that overlap one of them in a file."""
    # The file name of embedded audio is not a path, and another table may use it for other audio.
    in_files = [utterance for utterance in row.utterances if utterance.audio is None]
    combined, train_count = [*in_files, *dataset.utterances], len(in_files)
    disjoint = exclude_test_overlap(np.arange(train_count), combined, recordings=np.arange(len(combined)))
    overlaps = ~np.isin(np.arange(train_count, len(combined)), disjoint)
    return overlaps | row.provenance.match_recordings(dataset.recording_infos)


def _select_shared_labels(
    row: _MatrixRow, experiment: Experiment, indices: np.ndarray
) -> tuple[Task, list[Utterance], np.ndarray]:
    """Return the task that the row and the corpus share, its utterances, and their indices in the dataset."""
    trained_task, dataset = row.models[0].task, experiment.problem.dataset
    corpus = replace(experiment.corpora[0], utterances=[dataset.utterances[index] for index in indices])
    utterances = list(trained_task.select_scorable_subset(corpus, row.name).utterances)
    index_by_id = {dataset.utterances[index].id: index for index in indices}
    task = trained_task.from_utterances(f"what {experiment.name} shares with {row.name}", utterances)
    return task, utterances, np.array([index_by_id[utterance.id] for utterance in utterances])


def _detect_speaker_overlap(
    row: _MatrixRow, experiment: Experiment, test_indices: np.ndarray, is_seen: np.ndarray
) -> SpeakerOverlap:
    """Count the speaker of any training recording as seen, whatever name each corpus uses."""
    dataset = experiment.problem.dataset
    speakers = dataset.collect_field("speaker")
    seen_speakers = set(speakers[is_seen]) - {""}
    if not seen_speakers.isdisjoint(speakers[test_indices]):
        return SpeakerOverlap(True, SPEAKER_OVERLAP_DESCRIPTIONS[True])
    return detect_overlap(row.provenance, experiment.corpora, dataset, test_indices)


def _predict_cell(model: FittedRecipe, task: Task, dataset: Dataset, test_indices: np.ndarray) -> Fold:
    """Return the first fusion's outputs, restricted to the classes or targets of `task`."""
    fold = predict_test_set(model, dataset, test_indices).fold
    fusion_name, outputs = next(iter(fold.fused.items()))
    columns = [model.task.names.index(name) for name in task.names]
    return Fold("test", test_indices[:0], np.arange(len(test_indices)), {}, {}, {fusion_name: outputs[:, columns]})
