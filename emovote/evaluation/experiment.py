"""Preparation of an experiment from corpora and options, shared by `evaluate`, `sweep`, `train` and `matrix`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.runtime.versions import get_environment_versions
from emovote.corpus.labels import match_class
from emovote.corpus.records import Corpus, DataIssue
from emovote.evaluation.cross_validation import FoldResult, compute_costs
from emovote.evaluation.dataset_builder import (
    build_dataset,
    list_test_notes,
    make_ids_unique,
    make_unique_names,
    validate_speech_presence,
)
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.leakage.confounds import Confound, validate_confounds
from emovote.evaluation.leakage.overlap import (
    SPEAKER_OVERLAP_DESCRIPTIONS,
    SpeakerOverlap,
    are_speakers_seen,
    describe_split,
    detect_overlap,
)
from emovote.evaluation.run import Run
from emovote.evaluation.splits import Split, SplitOptions, make_split, make_test_corpus_split, validate_split
from emovote.inference.serialization.model_file import StoredModel
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import Resources
from emovote.pipeline.variants import TrainingVariants
from emovote.recipes.loading import with_pinned_extractors
from emovote.recipes.recipe import ADAPTED, BASE, Recipe
from emovote.tasks import Task, infer_task_class
from emovote.training.adaptation import with_base_inputs
from emovote.training.context import TrainingContext

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedModel:
    """The saved model that an experiment adapts."""

    name: str
    model: StoredModel

    def combine_overlap(self, seen_in_folds: bool | None, base_overlap: SpeakerOverlap) -> SpeakerOverlap:
        """Combine both overlaps. Speakers are unseen only if neither the folds nor the base model trained on them."""
        fold_description = SPEAKER_OVERLAP_DESCRIPTIONS[seen_in_folds]
        if base_overlap.description == fold_description:
            return SpeakerOverlap(seen_in_folds, f"{fold_description}, also by the base {self.name}")
        base_description = f"the base {self.name}: {base_overlap.description}"
        if seen_in_folds is False:
            return SpeakerOverlap(base_overlap.seen, base_description)
        if base_overlap.seen is False:
            return SpeakerOverlap(seen_in_folds, fold_description)
        return SpeakerOverlap(seen_in_folds or base_overlap.seen, f"{fold_description}; {base_description}")

    def describe_new_classes(self, classes: Sequence[str]) -> list[str]:
        base_classes = self.model.fitted.classes
        new_classes = [label for label in classes if match_class(label, base_classes) is None]
        if not new_classes:
            return []
        return [
            f"The base {self.name} lacks {', '.join(new_classes)}, which will be learned from the corpus alone. "
            f"If that is another name for one of its classes ({', '.join(base_classes)}), pass "
            '`merge={"OLD": "NEW"}`.'
        ]


def _describe_adaptation_gain(run: Run) -> str:
    base_uar, combined_uar = _compute_uar_percent(run, BASE), _compute_uar_percent(run, run.fusions[0])
    prefix = f"UAR of the base alone: {base_uar:.1f}"
    if run.fusions[0] != f"fusion:{ADAPTED}":  # the recipe's first fusion already includes a voter of the base model
        return f"{prefix}; of the decision: {combined_uar:.1f} ({combined_uar - base_uar:+.1f} over the base)."
    corpus_uar = _compute_uar_percent(run, run.fusions[1])
    return (
        f"{prefix}; of the corpus alone: {corpus_uar:.1f}; of both: {combined_uar:.1f} "
        f"({combined_uar - base_uar:+.1f} over the base, {combined_uar - corpus_uar:+.1f} over the corpus)."
    )


def _compute_uar_percent(run: Run, system: str) -> float:
    return round(100 * fmean(run.task.score(repeat.y_true, repeat.get_outputs(system)) for repeat in run.repeats), 1)


@dataclass(frozen=True)
class Experiment:
    """Extracted features, a split and everything else that a run reports, before any fitting."""

    name: str
    problem: TrainingContext
    split: Split
    excluded: list[DataIssue]
    corpora: Sequence[Corpus]
    confounds: Sequence[Confound]
    protocol: SplitOptions
    base: PretrainedModel | None = None

    def list_repeats(self) -> list["Experiment"]:
        """Return one experiment per seed. Each seed reassigns the folds, unless a test corpus fixes them."""
        experiments = [self]
        for seed in self.protocol.seeds[1:]:
            problem, protocol = replace(self.problem, seed=seed), replace(self.protocol, seed=seed)
            split = self.split if self.split.name == "test" else _split_dataset(problem, protocol, self.corpora)
            experiments.append(replace(self, problem=problem, split=split, protocol=protocol))
        return experiments

    def build_run(self, results: Sequence[FoldResult], *later_results: Sequence[FoldResult]) -> Run:
        """Build the run from the first repeat's `results` and those of any `later_results`."""
        recipe, dataset = self.problem.recipe, self.problem.dataset
        folds = [result.fold for result in results]
        later_folds = [[result.fold for result in repeat_results] for repeat_results in later_results]
        seen, overlap_description = self._detect_overlap([*folds, *chain.from_iterable(later_folds)])
        is_normalized = recipe.speaker_normalization or bool(
            self.problem.base and self.problem.base.normalizes_speakers
        )
        notes = _list_training_notes(dataset.collect_field("label"), self.split.trainable, folds)
        notes += list_test_notes(dataset, folds)
        notes += _list_rule_notes(recipe, self.problem.task)
        notes += [note for corpus in self.corpora for note in corpus.notes]
        run = Run(
            corpus=self.name,
            task=self.problem.task,
            recipe=recipe.to_dict(),
            split=describe_split(
                self.split.name, f"{self.split.description}; {overlap_description}", seen, is_normalized
            ),
            seed=self.problem.seed,
            utterances=list(dataset.utterances),
            folds=folds,
            dev=results[0].dev,
            left_out=self.excluded,
            notes=notes,
            confounds=[confound.as_record() for confound in self.confounds],
            costs=compute_costs(recipe, dataset, results),
            later_folds=later_folds,
            versions=get_environment_versions(),
            known_corpora=[corpus.dataset_name for corpus in self.corpora if corpus.dataset_name],
        )
        if self.base:
            run.notes += [*self.base.describe_new_classes(run.classes), _describe_adaptation_gain(run)]
        return run

    def _detect_overlap(self, folds: Sequence[Fold]) -> SpeakerOverlap:
        dataset = self.problem.dataset
        seen = are_speakers_seen(dataset.collect_field("speaker"), folds)
        if not self.base:
            return SpeakerOverlap(seen, SPEAKER_OVERLAP_DESCRIPTIONS[seen])
        test_indices = np.concatenate([self.split.dev, *(fold.test for fold in folds)])
        return self.base.combine_overlap(
            seen, detect_overlap(self.base.model.provenance, self.corpora, dataset, test_indices)
        )


def prepare_experiment(
    corpora: Sequence[Corpus],
    recipe: Recipe,
    resources: Resources,
    protocol: SplitOptions,
    test: Corpus | None = None,
    *,
    base: PretrainedModel | None = None,
) -> Experiment:
    """Validate the inputs, then extract the features and build the split. With `test`, `corpora` only train."""
    recipe.require_extras()
    task_class = infer_task_class([*corpora, *filter(None, [test])])
    name = " + ".join(make_unique_names(corpora))
    if test:
        name, corpora = f"{name} tested on {test.name}", _restrict_to_shared_labels(task_class, corpora, test)
    elif protocol.split == "corpus" and len(corpora) > 1:
        corpora = task_class.align_corpora(corpora)
    corpora = make_ids_unique(corpora)
    utterances = [utterance for corpus in corpora for utterance in corpus.utterances]
    for note in (note for corpus in corpora for note in corpus.notes):
        log.info("%s", note)
    _validate_task(task_class.from_utterances(name, utterances), recipe, base)
    if not test:
        validate_split(protocol, utterances, corpora[0].grouping)
    recipe = _finalize_recipe(recipe, base, resources.device)
    variants = TrainingVariants.from_recipe(recipe, len(utterances) - len(corpora[-1].utterances if test else ()))
    extraction = Extraction.from_steps(recipe.segmentation, variants, recipe.extractors, resources, cached=True)
    dataset, excluded = build_dataset(corpora, extraction)
    validate_speech_presence(name, dataset)
    task = task_class.from_utterances(name, dataset.utterances)
    problem = TrainingContext(recipe, dataset.preload(), task, protocol.seed, base.model.fitted if base else None)
    split = (
        make_test_corpus_split(dataset.utterances, corpora[-1]) if test else _split_dataset(problem, protocol, corpora)
    )
    confounds = validate_confounds(dataset, corpora, task.assign_strata(problem.y_true), split.trainable)
    return Experiment(name, problem, split, excluded, corpora, confounds, protocol, base)


def _restrict_to_shared_labels(task_class: type[Task], corpora: Sequence[Corpus], test: Corpus) -> list[Corpus]:
    """Restrict each training corpus to the labels of `test`, and `test` to those of any training corpus."""
    training = [task_class.align_corpora([corpus, test])[0] for corpus in corpora]
    return [*training, task_class.align_corpora([test, *training])[0]]


def _validate_task(task: Task, recipe: Recipe, base: PretrainedModel | None) -> None:
    for recognizer in recipe.recognizers.values():
        task.build_voter(recognizer.classifier.build_component())
    if base:
        task.require_classification("`base`")
        base.model.fitted.task.require_classification("`base`")
        for note in base.describe_new_classes(task.names):
            log.info("%s", note)


def _split_dataset(problem: TrainingContext, protocol: SplitOptions, corpora: Sequence[Corpus]) -> Split:
    return make_split(
        protocol, problem.dataset.utterances, corpora[0].grouping, problem.task.assign_strata(problem.y_true)
    )


def _finalize_recipe(recipe: Recipe, base: PretrainedModel | None, device: str) -> Recipe:
    """Pin the extractors, which downloads them. Only a pinned extractor can be matched with the base model's."""
    if recipe.base_inputs and not base:
        raise EmovoteError(f"The recipe '{recipe.name}' adapts a saved model. Pass `base`, or remove [base_inputs].")
    recipe = with_pinned_extractors(recipe, device)
    return with_pinned_extractors(with_base_inputs(recipe, base.model.fitted.recipe), device) if base else recipe


def _list_training_notes(labels: np.ndarray, trainable: np.ndarray, folds: Sequence[Fold]) -> list[str]:
    notes, dropped_count, untrained_labels = [], 0, set()
    for fold in folds:
        dropped_count += len(np.setdiff1d(trainable, fold.test)) - len(fold.train)
        untrained_labels |= set(labels[fold.test]) - set(labels[fold.train])
    if dropped_count:
        notes.append(f"{dropped_count} training utterances shared audio with their fold's test set, and were excluded.")
    for label in sorted(untrained_labels):
        notes.append(f"A fold tested '{label}' with none of it in training, so its recall in that fold is 0.")
    return notes


def _list_rule_notes(recipe: Recipe, task: Task) -> list[str]:
    """Name the fusions whose rule was replaced by its equivalent for this task."""
    changes = [
        f"'{name}' used {task.resolve_rule(plan.rule)} in place of {plan.rule}"
        for name, plan in recipe.fusions.items()
        if task.resolve_rule(plan.rule) != plan.rule
    ]
    return [f"For {task.kind}, the fusion {', and '.join(changes)}."] if changes else []
