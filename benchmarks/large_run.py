"""Time saving and loading a run of the maximum table size. Its votes are simulated, so it is for timing only."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_header, print_row

import emovote
from emovote.corpus.records import Utterance
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.run import Run
from emovote.recipes.loading import load_recipe
from emovote.report.run.writer import write_run
from emovote.tasks import ClassificationTask

CLASSES = ["anger", "disgust", "fear", "happiness", "neutral", "sadness"]
FOLDS = 5
UTTERANCES_PER_SPEAKER = 200


def simulate_run(utterance_count):
    rng, recipe = np.random.default_rng(0), load_recipe("classic")
    labels, speakers = np.arange(utterance_count) % len(CLASSES), np.arange(utterance_count) // UTTERANCES_PER_SPEAKER
    votes = {}
    for name in recipe.recognizers:
        scores = np.exp(rng.normal(size=(utterance_count, len(CLASSES))) + np.eye(len(CLASSES))[labels])
        votes[name] = scores / scores.sum(1, keepdims=True)
    folds = []
    for index in range(FOLDS):
        train, test = np.flatnonzero(speakers % FOLDS != index), np.flatnonzero(speakers % FOLDS == index)
        out_of_fold_votes, test_votes = (
            {name: values[rows] for name, values in votes.items()} for rows in (train, test)
        )
        fusion = f"fusion:{next(iter(recipe.fusions))}"
        fused, voter_weights = (
            {fusion: np.mean(list(test_votes.values()), 0)},
            {fusion: dict.fromkeys(votes, 1 / len(votes))},
        )
        folds.append(Fold(str(index), train, test, out_of_fold_votes, test_votes, fused, voter_weights))
    utterances = []
    for index, (label, speaker) in enumerate(zip(labels.tolist(), speakers.tolist(), strict=True)):
        name = f"speaker-{speaker}/recording-{index}.wav"
        utterances.append(Utterance(name, f"/corpora/large/{name}", CLASSES[label], speaker=f"speaker-{speaker}"))
    split = {"name": "speaker", "words": "simulated", "speakers_seen": False, "speaker_normalization": False}
    return Run("simulated", ClassificationTask(CLASSES), recipe.to_dict(), split, 0, utterances, folds)


def time_step(step, function, *parser):
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    result = function(*parser)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print_row(
        step,
        f"{time.perf_counter() - start_time:.0f}",
        f"{time.process_time() - start_cpu_time:.0f}",
        f"{peak_gigabytes:.1f}",
    )
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=2_000_000)
    utterance_count = parser.parse_args().utterances
    with tempfile.TemporaryDirectory() as directory:
        print_header(f"{utterance_count:,} utterances", "wall s", "CPU s", "peak GB so far")
        run = time_step("simulate", simulate_run, utterance_count)
        time_step("score, save and report", write_run, run, Path(directory))
        expected = run.utterances[-1], run.folds[-1].votes
        del run
        loaded = time_step("open", emovote.load_run, directory)
        np.testing.assert_equal((loaded.utterances[-1], loaded.folds[-1].votes), expected)
        for file in sorted(Path(directory).glob("*.*")):
            print(f"{file.name}: {file.stat().st_size / 2**20:,.1f} MB")
