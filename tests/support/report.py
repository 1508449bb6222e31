"""Simulated runs that are complete enough for a report."""

from dataclasses import replace

import numpy as np

from emovote.recipes.loading import load_recipe
from emovote.report.run.writer import write_run
from emovote.tasks import ClassificationTask
from emovote.training.ensemble import fit_ensembles
from support import simulate_run

INJECTION_LABELS = ["<script>alert(1)</script>", "=1+1", r"50% \input{x} & $_#", "</svg><img src=x>"]
# Every kind of setting that a fusion can have.
FUSIONS = {
    "ann": {"best_per_features": 2, "rank_by": "accuracy"},
    "fixed": {"voters": ["r3", "r0", "r2", "r1"], "ties": "listed"},
    "svm": {"voters": ["r0", "r1", "r4"], "rule": "sum", "weights": "fitted"},
    "given": {"voters": ["r0", "r1", "r2"], "weights": [1, 0, 2.5]},
    "logistic": {"voters": ["r1", "r2", "r3"], "rule": "logistic"},
}


def with_recipe(run, fusions, **recognizer_options):
    """Give the simulated `run` a complete recipe, and fit its `fusions` on the inner folds as training does."""
    recognizers = {
        name: {"features": f"set{index % 2}", "classifier": "ridge", **recognizer_options}
        for index, name in enumerate(run.recognizers)
    }
    features = {name: {"steps": ["prosody"]} for name in ("set0", "set1")}
    recipe = load_recipe({"name": "simulated", "features": features, "recognizers": recognizers, "fusions": fusions})
    for fold in [fold for repeat in run.repeats for fold in repeat.folds]:
        ensembles = fit_ensembles(recipe, run.task, fold.inner, run.all_y_true[fold.train])
        fold.fused = {f"fusion:{name}": ensemble.fuse(fold.votes) for name, ensemble in ensembles.items()}
        fold.panels = {f"fusion:{name}": ensemble.weights for name, ensemble in ensembles.items()}
        fold.margins = next(iter(ensembles.values())).interval_half_widths
    split = {"name": "speaker", "words": "simulated", "speakers_seen": False, "speaker_normalization": False}
    return replace(run, recipe=recipe.to_dict(), split=split)


def with_classes(run, names):
    renamed = dict(zip(run.classes, names, strict=True))
    utterances = [replace(utterance, label=renamed[utterance.label]) for utterance in run.utterances]
    return replace(run, task=ClassificationTask(list(names)), utterances=utterances)


def with_windows(run):
    """Give the first recognizer two windows per utterance."""
    for fold in run.folds:
        probabilities = np.repeat(fold.votes["r0"], 2, axis=0)
        fold.segments["r0"] = {"probabilities": probabilities, "counts": np.full(len(fold.test), 2)}
    return run


def simulate_repeated_run(skills, seed_count):
    first, *later = (simulate_run(skills, seed) for seed in range(seed_count))
    return replace(first, later_folds=[run.folds for run in later])


def write_run_to(run, directory, **options):
    run.path = directory
    directory.mkdir(exist_ok=True)
    write_run(run, directory, **options)
    return run
