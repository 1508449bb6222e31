"""Official train, dev and test partitions, duplicates across a split, and speakers with very few files."""

import json

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from support import encode_audio, resample_to, write_table, write_wav

import emovote
from emovote.audio import load_audio

QUICK = {"config": "quick", "jobs": 1}
PARTITIONS = {"male1": "train", "female1": "train", "male2": "dev", "female2": "test"}


@pytest.fixture
def partitioned_table(rows, tmp_path):
    return write_table(tmp_path / "parts.csv", [row | {"fold": PARTITIONS[row["speaker"]]} for row in rows])


def get_partitions(run, rows):
    return {run.utterances[row].fold for row in rows}


@pytest.mark.parametrize("split", [None, "column"])
def test_official_partitions_give_one_fixed_split_with_a_separate_dev_score(partitioned_table, tmp_path, split):
    emovote.evaluate(partitioned_table, tmp_path / "run", split=split, **QUICK)
    run = emovote.load_run(tmp_path / "run")
    (fold,) = run.folds
    assert [get_partitions(run, rows) for rows in (fold.train, run.dev.test, fold.test)] == [
        {"train"},
        {"dev"},
        {"test"},
    ]
    dev_uar = balanced_accuracy_score(run.all_y_true[run.dev.test], run.dev.fused["fusion:alone"].argmax(1))
    assert json.loads((run.path / "metrics.json").read_text())["dev"]["uar"] == pytest.approx(dev_uar)


def test_the_test_partition_is_never_trained_on_under_any_split(partitioned_table, rows, tmp_path):
    other = write_table(tmp_path / "other.csv", rows[32:48:2])
    for options in ({"split": "speaker"}, {"split": "random"}, {"test": other}):
        run = emovote.evaluate(partitioned_table, **options, **QUICK)
        assert "test" not in get_partitions(run, np.concatenate([fold.train for fold in run.folds]))
    for split, count in ((None, 32), ("none", 32), ("loso", 48)):
        model = emovote.train(partitioned_table, split=split, **QUICK)
        scored = emovote.evaluate(partitioned_table, model=model, jobs=1)
        assert sum(model.card["utterances"].values()) == count
        assert (len(scored.test_utterances), scored.split["speakers_seen"]) == (16, False)


def test_a_re_encoded_duplicate_never_spans_training_and_test_set(rows, tmp_path):
    samples = load_audio(rows[0]["file"])
    duplicates = [
        write_wav(tmp_path / "quieter.wav", 0.3 * samples),
        write_wav(tmp_path / "resampled.wav", resample_to(np.pad(samples, 3000), 44100), 44100),
        encode_audio(tmp_path / "lossy.mp3", samples, "mp3", "mp3"),
    ]
    table = write_table(tmp_path / "t.csv", rows + [rows[-1] | {"file": duplicate} for duplicate in duplicates])
    first, second = emovote.evaluate(table, split="column", **QUICK).folds
    assert set(first.train) == set(range(32, 64))
    assert set(second.train) == set(range(1, 32))


def test_a_misspelled_speaker_with_one_file_joins_the_most_similar_speakers_fold(rows, tmp_path):
    rows[20]["speaker"] = "femal1"
    run = emovote.evaluate(write_table(tmp_path / "t.csv", rows), **QUICK)
    assert [len(fold.test) for fold in run.folds] == [16] * 4
    assert ["femal1", "female1"] in [fold["test_speakers"] for fold in run.metrics["folds"]]
