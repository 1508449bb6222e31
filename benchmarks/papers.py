"""Reproduce the figures of docs/benchmarks/papers.md and cnn.md, with the papers' speaker-dependent protocols."""

import logging

import numpy as np
from common import build_parser, print_header, print_row

import emovote
from emovote.core.probability import to_class_indices
from emovote.report.tables import format_percent, format_percent_interval

PAPER_CLASSES = ["anger", "fear", "happiness", "sadness", "neutral"]
# CORPUS:RECIPE pairs. VGGish on CREMA-D is omitted: it takes most of a day on a CPU.
TRAININGS = ["emodb:paper-vggish", "emodb:paper-dscnn", "emodb:dscnn", "cremad:paper-dscnn"]


def compute_mean_fold_accuracy(run, system):
    """Return the ANN paper's score: the mean accuracy over folds. A rejected utterance counts as an error."""
    is_correct = to_class_indices(run.probabilities(system)) == run.labels
    return np.mean([is_correct[run.fold_names == fold].mean() for fold in np.unique(run.fold_names)])


def reproduce_ann_table_2(data_directory):
    """Print each system's mean accuracy and range over three seeds."""
    systems = ("fusion:ann", "fusion:ann-fixed", "fusion:ann-all", "fusion:svm", "best-single")
    options = {"config": "paper-ann", "classes": PAPER_CLASSES, "split": "random"}
    runs = [emovote.evaluate(data_directory / "emodb", seed=seed, **options) for seed in range(3)]
    print_header("system", "accuracy", "range")
    for system in systems:
        scores = [compute_mean_fold_accuracy(run, system) for run in runs]
        print_row(f"`{system}`", format_percent(np.mean(scores)), format_percent_interval([min(scores), max(scores)]))


def reproduce_cnn_table_7(data_directory, trainings, split):
    """Print the accuracy of each window voting rule. Training resumes from cached checkpoints."""
    print_header("corpus", "recipe", "test utterances", "without", "majority", "average", "maximum")
    for training in trainings:
        corpus, recipe = training.split(":")
        overrides = {"recognizers.dscnn.inner": "none"} if recipe == "dscnn" else {}
        run = emovote.evaluate(data_directory / corpus, config=recipe, overrides=overrides, split=split)
        (voting_metrics,) = run.metrics["segment_voting"].values()
        print_row(
            corpus,
            f"`{recipe}`",
            len(run.test_utterances),
            *(format_percent(scores["accuracy"]) for scores in voting_metrics.values()),
        )


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("paper", choices=["ann", "cnn"])
    parser.add_argument("--trainings", nargs="+", default=TRAININGS, metavar="CORPUS:RECIPE")
    parser.add_argument("--split", default="holdout")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("emovote.cnn_plugin").setLevel(logging.INFO)
    if options.paper == "ann":
        reproduce_ann_table_2(options.data)
    else:
        reproduce_cnn_table_7(options.data, options.trainings, options.split)
