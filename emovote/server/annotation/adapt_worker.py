"""Adapts a model to a corrections table, in a subprocess that the server can terminate at any time."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from emovote import api
from emovote.analysis.significance import compare_pairs
from emovote.api.arguments import read_corpora
from emovote.core.errors import EmovoteError
from emovote.core.probability import to_class_indices
from emovote.core.text import format_count, format_list
from emovote.corpus.labels import match_class
from emovote.corpus.records import Utterance
from emovote.corpus.tables.readers import read_table
from emovote.evaluation.cross_validation import cross_validate
from emovote.evaluation.experiment import Experiment, PretrainedModel, prepare_experiment
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.model_card import train_model
from emovote.evaluation.run import Run
from emovote.evaluation.splits import NO_SPLIT, SplitOptions
from emovote.inference.model import Model
from emovote.inference.prior import make_prior
from emovote.inference.serialization.model_file import StoredModel, write_model
from emovote.pipeline.resources import Resources, open_resources
from emovote.training.adaptation import build_adaptation_recipe

# Below these counts the confidence interval is too wide or undefined: a paired test needs six speakers.
_MIN_PER_CLASS, _MIN_SPEAKERS, _MIN_RANDOM_REVIEWS = 10, 6, 20
# The served model's prior counts as this many random reviews in the adapted model's prior.
_PRIOR_PSEUDO_COUNT = 10


def adapt_model(table_path: Path, base: Model, classes: Sequence[str], output_path: Path) -> dict[str, Any]:
    """Write the adapted model to `output_path`, and report its cross-validated gain over `base`."""
    speakers = {cells.get("speaker", "") for _, cells in read_table(table_path, ["file"])}
    split = "speaker" if len(speakers) > 1 and all(speakers) else "random"
    with open_resources(None) as resources:
        adapted = train_adapted_model(table_path, base, classes, resources)
        write_model(output_path, adapted)
        class_warnings = _get_class_warnings(base, adapted)
        try:
            experiment = _prepare_experiment(table_path, base, classes, resources, split)
            run = _restrict_to_random_sample(experiment.build_run(cross_validate(experiment.problem, experiment.split)))
        except EmovoteError as error:
            conclusion = "There is too little data to measure the adapted model's gain."
            return {"verdict": conclusion, "gain": None, "cautions": [str(error), *class_warnings]}
    gain, warnings = _compute_gain(run, base), _get_validity_warnings(run)
    return {"verdict": _format_conclusion(gain, warnings), "gain": gain, "cautions": [*warnings, *class_warnings]}


def train_adapted_model(table_path: Path, base: Model, classes: Sequence[str], resources: Resources) -> StoredModel:
    """Train as `train --base` does, but keep `classes` that `table` lacks, and estimate a prior."""
    experiment = _prepare_experiment(table_path, base, classes, resources, NO_SPLIT)
    prior = _estimate_prior(experiment.problem.task.names, experiment.problem.dataset.utterances, base)
    return replace(train_model(experiment), prior=prior)


def _prepare_experiment(
    table_path: Path, base: Model, classes: Sequence[str], resources: Resources, split: str
) -> Experiment:
    corpora = read_corpora([table_path], {}, resources.cache.download_directory)
    recipe = build_adaptation_recipe(base.fitted.recipe)
    experiment = prepare_experiment(
        corpora, recipe, resources, SplitOptions(split), base=PretrainedModel(base.name, base.stored)
    )
    task = experiment.problem.task
    unreviewed_classes = [name for name in classes if match_class(name, task.names) is None]
    task = replace(task, names=sorted([*task.names, *unreviewed_classes], key=str.casefold))
    return replace(experiment, problem=replace(experiment.problem, task=task))


def _estimate_prior(classes: Sequence[str], utterances: Sequence[Utterance], base: Model) -> dict[str, float]:
    """Return the class frequencies of the random reviews, smoothed with the prior of `base`.

    Reviews in any other order are a biased sample. A class that `base` lacks starts at the uniform value.
    """
    base_prior = dict(zip(base.classes, base.resolve_prior().probabilities, strict=True))
    weights = np.array([base_prior.get(match_class(name, base.classes) or "", 1 / len(base_prior)) for name in classes])
    label_counts = Counter(utterance.label for utterance in utterances if _is_random(utterance))
    counts = _PRIOR_PSEUDO_COUNT * weights / weights.sum() + [label_counts[name] for name in classes]
    return dict(zip(classes, (counts / counts.sum()).tolist(), strict=True))


def _is_random(utterance: Utterance) -> bool:
    return utterance.columns.get("picked_by") == "random"


def _restrict_to_random_sample(run: Run) -> Run:
    """Restrict the test sets to randomly selected corrections, if there are enough. Training uses all corrections."""
    is_random = np.array(list(map(_is_random, run.utterances)))
    if is_random.sum() < _MIN_RANDOM_REVIEWS:
        return run
    folds = []
    for fold in run.folds:
        mask = is_random[fold.test]
        votes = {name: outputs[mask] for name, outputs in fold.votes.items()}
        fused = {name: outputs[mask] for name, outputs in fold.fused.items()}
        if mask.any():
            folds.append(replace(fold, test=fold.test[mask], votes=votes, fused=fused))
    return replace(run, folds=folds)


def _predict_served(run: Run, base: Model) -> np.ndarray:
    """Return the labels that `predict` gives with `base`, one-hot. A label outside the run's classes is NaN: wrong."""
    one_hot_by_class = dict(zip(run.classes, np.eye(len(run.classes)), strict=True))
    missing = np.full(len(run.classes), np.nan)
    labels = (match_class(prediction.label or "", run.classes) for prediction in base.predict(run.test_utterances))
    return np.array([one_hot_by_class[label] if label else missing for label in labels])


def _predict_adapted(run: Run, base: Model) -> np.ndarray:
    """Return the held-out probabilities, each under the prior estimated from its fold's training set."""

    def apply_prior(fold: Fold) -> np.ndarray:
        prior = _estimate_prior(run.classes, [run.utterances[index] for index in fold.train], base)
        return make_prior(run.classes, prior, None, None).apply(fold.fused[run.fusions[0]])

    return run.concatenate_folds(apply_prior)


def _compute_gain(run: Run, base: Model) -> dict[str, Any]:
    before, after = _predict_served(run, base), _predict_adapted(run, base)
    (difference,) = compare_pairs(run, [("after", "before")], {"after": [after], "before": [before]})
    return {
        "before": run.task.score(run.y_true, before),
        "after": run.task.score(run.y_true, after),
        "correct_before": int((to_class_indices(before) == run.y_true).sum()),
        "correct_after": int((to_class_indices(after) == run.y_true).sum()),
        "difference": difference.difference,
        "interval": difference.interval,
        "chance": 1 / len(run.classes),
        "learned": len(run.utterances),
        "tested": len(run.test_utterances),
        "split": run.split["words"],
    }


def _format_conclusion(gain: dict[str, Any], warnings: Sequence[str]) -> str:
    if gain["interval"] is None:
        return "There is too little data to tell whether the adapted model is better."
    low, high = gain["interval"]
    if high < 0:
        return "The adapted model scored significantly lower."
    if low <= 0:
        return "The difference is not statistically significant."
    if warnings or gain["after"] <= gain["chance"] or gain["correct_after"] < gain["correct_before"]:
        return "The adapted model scored higher here, but that does not show that it is better on other recordings."
    return "The adapted model is better on recordings like these."


def _get_validity_warnings(run: Run) -> list[str]:
    """Return the reasons why the gain may not generalize."""
    confounds = [f"The labels are confounded. {confound['summary']}." for confound in run.confounds]
    return [
        *_check_sampling_bias(run),
        *_check_class_counts(run),
        *_check_speaker_count(run),
        *_check_exclusions(run),
        *confounds,
    ]


def _check_sampling_bias(run: Run) -> list[str]:
    if all(map(_is_random, run.test_utterances)):
        return []
    return [
        "These recordings are a biased sample. Ordering by uncertainty or error selects the model's weakest cases, "
        "so the gain is overestimated, and a model trained only on them can get worse on the rest. "
        f"Review {_MIN_RANDOM_REVIEWS} or more in random order, and the gain is measured on those."
    ]


def _check_class_counts(run: Run) -> list[str]:
    counts = Counter(utterance.label for utterance in run.test_utterances)
    labels = sorted({utterance.label for utterance in run.utterances}, key=str.casefold)
    rare_classes = [f"{label} ({counts[label]})" for label in labels if counts[label] < _MIN_PER_CLASS]
    if not rare_classes:
        return []
    return [
        f"Too few corrections were tested for a reliable score: {format_list(rare_classes)}. "
        f"Aim for {_MIN_PER_CLASS} each."
    ]


def _check_speaker_count(run: Run) -> list[str]:
    speakers = {utterance.speaker for utterance in run.test_utterances}
    if not all(speakers):
        return ["Some recordings have no speaker ID, so the gain may not generalize to new speakers."]
    if len(speakers) < _MIN_SPEAKERS:
        return [
            f"The test has {format_count(len(speakers), 'speaker')}, and estimating the gain on new speakers requires "
            f"{_MIN_SPEAKERS}. A model that is fitted to a few speakers can get worse on others."
        ]
    if run.split["speakers_seen"] is not False:
        return ["These speakers may be in the model's training data, so both scores may be optimistic."]
    return []


def _check_exclusions(run: Run) -> list[str]:
    if not run.left_out:
        return []
    first = run.left_out[0]
    return [f"{format_count(len(run.left_out), 'correction')} could not be used, such as {first.file}: {first.reason}."]


def _get_class_warnings(base: Model, adapted: StoredModel) -> list[str]:
    classes = adapted.fitted.classes
    untrained = [name for name in classes if name not in adapted.card["utterances"]]
    classes_by_warning = {
        "The adapted model has this corpus's classes, so it never predicts {}.": [
            name for name in base.classes if match_class(name, classes) is None
        ],
        "These classes had no training recordings, so the served model decides on them: {}.": [
            name for name in untrained if match_class(name, base.classes)
        ],
        "The served model lacks these classes, so review two or more recordings of each: {}.": [
            name for name in untrained if not match_class(name, base.classes)
        ],
    }
    return [warning.format(format_list(names)) for warning, names in classes_by_warning.items() if names]


def main(table_path: str, base_path: str, classes_path: str, output_path: str, report_path: str) -> None:
    logging.disable(logging.WARNING)  # warnings go into the report, not the server's log
    classes = json.loads(Path(classes_path).read_text("utf-8"))
    try:
        result = adapt_model(Path(table_path), api.load(base_path), classes, Path(output_path))
    except EmovoteError as error:
        result = {"error": str(error)}
    Path(report_path).write_text(json.dumps(result), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
