"""Measure the gain of the web UI's "Adapt the model" on the recordings that were not reviewed.

Each draw shuffles a corpus, reviews the first recordings in the UI's order with the corpus's labels, and adapts the
model with the server's code. Both models then predict as `emovote predict` does, each with its own classes and
prior. A class that a model lacks counts as an error. Features are cached, so only the first run is slow.
The exit code is 1 if the adapted model's mean accuracy or UAR is below the served model's on any corpus.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import build_parser, print_header, print_row
from sklearn.metrics import recall_score

import emovote
from emovote.api.arguments import read_corpora
from emovote.core.probability import to_class_indices
from emovote.corpus.labels import match_class
from emovote.evaluation.cross_validation import predict_test_set
from emovote.inference.prior import make_prior
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import open_resources
from emovote.server.annotation.adapt_worker import train_adapted_model
from emovote.server.annotation.adaptation import get_labels, write_training_table
from emovote.server.annotation.corrections import CorrectionTable
from emovote.server.annotation.session import DEFAULT_ORDER, AnnotationSession, BackgroundPredictionStore

CORPORA = {"URDU": "urdu/table.csv", "IndoWave": "indowave/table.csv"}


def extract_dataset(utterances, stored_model, resources):
    fitted = stored_model.fitted
    recipe = fitted.recipe
    extraction = Extraction.from_steps(
        recipe.segmentation, fitted.variant_selector, recipe.extractors, resources, cached=True
    )
    return Dataset.extract(utterances, extraction)


def predict_labels(stored_model, dataset, classes):
    """Return the label of each utterance in the spelling of `classes`, or "" for any other label and a rejection."""
    fitted, indices = stored_model.fitted, np.arange(len(dataset.utterances))
    fold = predict_test_set(fitted, dataset, indices).fold
    probabilities = make_prior(fitted.classes, stored_model.prior, None, None).apply(next(iter(fold.fused.values())))
    return np.array([*(match_class(name, classes) or "" for name in fitted.classes), ""])[
        to_class_indices(probabilities)
    ]


def adapt_model(model, utterances, resources, options):
    """Review `utterances` in the default order. Return the adapted model and the reviewed indices."""
    served_utterances = [replace(utterance, label="") for utterance in utterances] if options.unlabelled else utterances
    with tempfile.TemporaryDirectory() as directory:
        review = AnnotationSession(
            "", BackgroundPredictionStore(model, served_utterances), CorrectionTable(Path(directory, "corrections.csv"))
        )
        reviewed_indices = review.get_queue(DEFAULT_ORDER, "waiting", "")[: options.reviews]
        for index in reviewed_indices:
            review.set_correction(index, {"label": utterances[index].label}, DEFAULT_ORDER)
        table = Path(directory, "training.csv")
        classes, _ = write_training_table(review, get_labels(review), table)
        return train_adapted_model(table, model, classes, resources), reviewed_indices


def compute_scores(y_true, y_pred):
    """Return the accuracy and the UAR, in percent."""
    uar = recall_score(y_true, y_pred, labels=np.unique(y_true), average="macro")
    return 100 * np.array([np.mean(y_true == y_pred), uar])


def score_draws(model, corpus, resources, options):
    """Return the scores on the unreviewed recordings, of shape (draws, [served, adapted], [accuracy, UAR])."""
    dataset = extract_dataset(corpus.utterances, model.stored, resources)
    utterances, y_served = dataset.utterances, predict_labels(model.stored, dataset, corpus.classes)
    y_true, adapted_dataset, scores = np.array([utterance.label for utterance in utterances]), None, []
    for seed in range(options.draws):
        permutation = np.random.default_rng(seed).permutation(len(utterances))
        adapted, reviewed = adapt_model(model, [utterances[index] for index in permutation], resources, options)
        adapted_dataset = adapted_dataset or extract_dataset(utterances, adapted, resources)
        y_adapted = predict_labels(adapted, adapted_dataset, corpus.classes)
        unreviewed = np.delete(permutation, reviewed)
        scores.append([compute_scores(y_true[unreviewed], y_pred[unreviewed]) for y_pred in (y_served, y_adapted)])
    return np.array(scores)


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--model", default="built-in")
    parser.add_argument("--corpora", nargs="+", default=list(CORPORA), choices=CORPORA)
    parser.add_argument("--reviews", type=int, default=40)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--unlabelled", action="store_true", help="serve the recordings without their labels")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    model, is_worse = emovote.load(options.model), False
    print_header("corpus", "served accuracy", "adapted accuracy", "served UAR", "adapted UAR", "least gain in accuracy")
    with open_resources(options.jobs) as resources:
        for name in options.corpora:
            (corpus,) = read_corpora([options.data / CORPORA[name]], {}, resources.cache.download_directory)
            scores = score_draws(model, corpus, resources, options)
            served, adapted = scores.mean(0)
            min_gain = (scores[:, 1, 0] - scores[:, 0, 0]).min()
            print_row(name, *(f"{score:.1f}" for score in scores.mean(0).T.flat), f"{min_gain:+.1f}")
            is_worse |= bool((adapted < served).any())
    sys.exit(int(is_worse))


if __name__ == "__main__":
    main()
