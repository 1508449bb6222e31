"""Measure the gain of `--base` with few labelled clips per class, on corpora outside the built-in model's training set.

Each draw tests on a third of a corpus's speakers and samples its training clips from the others. A class with fewer
clips contributes all of them. Only the base model's classes are used, unless --new-classes is given.
"""

from dataclasses import replace

import numpy as np
from common import build_parser, print_header, print_row

import emovote
from emovote.api.arguments import read_corpora
from emovote.core.probability import score_uar, to_class_indices
from emovote.corpus.labels import filter_model_classes
from emovote.evaluation.cross_validation import cross_validate
from emovote.evaluation.experiment import PretrainedModel, prepare_experiment
from emovote.evaluation.splits import NO_SPLIT, Split, SplitOptions
from emovote.pipeline.resources import open_resources
from emovote.tasks.classification.metrics import compute_calibration_error
from emovote.training.adaptation import build_adaptation_recipe

CORPORA = {"RAVDESS": "ravdess", "EmoTale": "emotale/table.csv", "EMOVO": "emovo/table.csv", "URDU": "urdu/table.csv"}
MAX_ATTEMPTS = 1000


def prepare_context(source, base, resources, options):
    (corpus,) = read_corpora([source], {}, resources.cache.download_directory)
    if not options.new_classes:
        corpus = filter_model_classes(corpus, base.model.fitted.classes, base.name)
    if options.other_names:
        renamed = [
            replace(utterance, label=f"class {corpus.classes.index(utterance.label)}")
            for utterance in corpus.utterances
        ]
        corpus = replace(corpus, utterances=renamed)
    recipe = build_adaptation_recipe(base.model.fitted.recipe)
    return prepare_experiment([corpus], recipe, resources, SplitOptions(NO_SPLIT), base=base).problem


def sample_split(context, clips_per_class, seed, one_speaker):
    """Sample a split, retrying until the training set and the test set both contain every class."""
    rng, speakers, labels = np.random.default_rng(seed), context.dataset.collect_field("speaker"), context.y_true
    for _ in range(MAX_ATTEMPTS):
        shuffled = rng.permutation(np.unique(speakers))
        is_test = np.isin(speakers, shuffled[: len(shuffled) // 3])
        is_candidate = speakers == shuffled[-1] if one_speaker else ~is_test
        indices_by_class = [np.flatnonzero(is_candidate & (labels == label)) for label in np.unique(labels)]
        if len(set(labels[is_test])) == len(indices_by_class) and min(map(len, indices_by_class)) >= min(
            clips_per_class, 2
        ):
            train_indices = np.sort(
                np.concatenate([rng.permutation(rows)[:clips_per_class] for rows in indices_by_class])
            )
            return Split("drawn", "", {"test": np.flatnonzero(is_test)}, train_indices, grouped=True)
    raise SystemExit(f"None of {MAX_ATTEMPTS} sampled splits has every class in both the training and the test set.")


def score_split(context, split):
    """Return the UARs of the base model, the corpus-only model and their fusion, and the fusion's calibration error."""
    fold = cross_validate(context, split)[0].fold
    fused, corpus_only = fold.fused.values()
    labels, is_predicted = context.y_true[fold.test], ~np.isnan(fused[:, 0])
    recalls = [score_uar(labels, to_class_indices(system)) for system in (fold.votes["base"], corpus_only, fused)]
    return 100 * np.array([*recalls, compute_calibration_error(labels[is_predicted], fused[is_predicted])["error"]])


def print_scores(clips_per_class, name, scores):
    base, corpus, fused, error = scores
    gains = f"{fused - base:+.1f}", f"{fused - corpus:+.1f}"
    print_row(clips_per_class, name, f"{base:.1f}", f"{corpus:.1f}", f"{fused:.1f}", *gains, f"{error:.1f}")


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--base", default="built-in")
    parser.add_argument("--corpora", nargs="+", default=list(CORPORA), choices=CORPORA)
    parser.add_argument("--clips", nargs="+", type=int, default=[2, 5, 10, 50], help="per class")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--one-speaker", action="store_true", help="take all clips from one speaker")
    parser.add_argument("--new-classes", action="store_true", help="keep the classes that the base lacks")
    parser.add_argument("--other-names", action="store_true", help="rename every class to a name that the base lacks")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    model = emovote.load(options.base)
    base = PretrainedModel(model.name, model.stored)
    with open_resources(options.jobs) as resources:
        contexts = {
            name: prepare_context(options.data / CORPORA[name], base, resources, options) for name in options.corpora
        }
    print_header(
        "clips per class",
        "corpus",
        "base",
        "corpus only",
        "fused",
        "gain over base",
        "gain over corpus",
        "calibration error",
    )
    for clips_per_class in options.clips:
        corpus_scores = []
        for name, context in contexts.items():
            splits = [
                sample_split(context, clips_per_class, seed, options.one_speaker) for seed in range(options.draws)
            ]
            corpus_scores.append(np.mean([score_split(context, split) for split in splits], 0))
            print_scores(clips_per_class, name, corpus_scores[-1])
        print_scores(clips_per_class, "mean", np.mean(corpus_scores, 0))


if __name__ == "__main__":
    main()
