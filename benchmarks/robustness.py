"""Measure how predictions change with the recording condition. A rejected utterance counts as an error.

For each fold, a recipe is trained on clean speech and tested on the fold's unseen speakers in every condition.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
from common import build_parser, print_header, print_row
from conditions import CONDITIONS, build_music_condition

import emovote
from emovote.api.arguments import read_corpora
from emovote.audio import load_audio
from emovote.core.probability import score_uar, to_class_indices
from emovote.evaluation.saved_model import evaluate_saved_model
from emovote.inference.options import PredictionOptions
from emovote.pipeline.resources import open_resources
from emovote.report.tables import format_percent
from emovote.tasks.classification.metrics import compute_calibration_error

FOLDS = {"EMO-DB": "emodb/pairs.csv", "RAVDESS": "ravdess/emobox.csv"}
HIGH_CONFIDENCE = 0.8


def train_fold_models(recipe, utterances, jobs):
    table = pandas.DataFrame(
        {key: [getattr(utterance, key) for utterance in utterances] for key in ("file", "speaker", "label")}
    )
    folds = np.array([utterance.fold for utterance in utterances])
    return {fold: emovote.train(table[folds != fold], config=recipe, split="none", jobs=jobs) for fold in set(folds)}


def predict_probabilities(corpus, files, models, resources):
    """Return the probabilities of `evaluate --model --prior equal`, with `files` replacing the utterances' audio."""
    degraded = [replace(utterance, audio=file) for utterance, file in zip(corpus.utterances, files, strict=True)]
    by_id = {}
    for fold, model in models.items():
        test = replace(corpus, utterances=[utterance for utterance in degraded if utterance.fold == fold])
        aggregator = model.make_aggregator(test.utterances, PredictionOptions(prior="equal"))
        run = evaluate_saved_model(model.stored, model.name, aggregator, test, resources)
        by_id |= dict(
            zip((utterance.id for utterance in run.test_utterances), run.probabilities(run.fusions[0]), strict=True)
        )
    return np.array([by_id[utterance.id] for utterance in degraded])


def evaluate_conditions(corpus, models, conditions, resources):
    clips = [load_audio(utterance.file) / 2 for utterance in corpus.utterances]  # headroom for the added sounds
    classes = next(iter(models.values())).classes
    y_true, y_baseline = np.array([classes.index(utterance.label) for utterance in corpus.utterances]), None
    for name, condition in conditions.items():
        rng = np.random.default_rng(0)
        probabilities = predict_probabilities(corpus, [condition(clip, rng) for clip in clips], models, resources)
        y_pred = to_class_indices(probabilities)
        y_baseline, is_predicted = y_pred if y_baseline is None else y_baseline, y_pred >= 0
        is_confident_error = (y_pred != y_true) & (probabilities.max(1) > HIGH_CONFIDENCE)
        error = (
            format_percent(compute_calibration_error(y_true[is_predicted], probabilities[is_predicted])["error"])
            if is_predicted.any()
            else "-"
        )
        fractions = (score_uar(y_true, y_pred), np.mean(y_pred == y_baseline), is_confident_error.mean())
        print_row(name, *map(format_percent, fractions), error, np.sum(~is_predicted))


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--models", nargs="+", default=["classic"], help="recipes, or built-in")
    parser.add_argument("--corpora", nargs="+", default=list(FOLDS), choices=FOLDS)
    parser.add_argument("--conditions", nargs="+", help="conditions to run; the first is the baseline")
    parser.add_argument("--music", nargs="+", type=Path, help="files of instrumental music, for one more condition")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    conditions = CONDITIONS | (
        {"amid music": build_music_condition(list(map(load_audio, options.music)))} if options.music else {}
    )
    conditions = {name: conditions[name] for name in options.conditions or conditions}
    for name in options.models:
        for corpus_name in options.corpora:
            built_in = emovote.load() if name == "built-in" else None
            corpus_options = {"classes": built_in.classes} if built_in else {}
            (corpus,) = read_corpora([options.data / FOLDS[corpus_name]], corpus_options, Path())
            if built_in:
                models = {utterance.fold: built_in for utterance in corpus.utterances}
            else:
                models = train_fold_models(name, corpus.utterances, options.jobs)
            print_header(
                f"{name} on {corpus_name}", "UAR", "same label", "wrong at over 80%", "calibration error", "rejected"
            )
            with open_resources(options.jobs) as resources:
                evaluate_conditions(corpus, models, conditions, resources)
