"""Repeats, several corpora, and feature selection within a recognizer."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import SMALL_OVERRIDES, read_csv, simulate_run, write_table

import emovote
from emovote import EmovoteError
from emovote.classifiers import RidgeClassifier
from emovote.features import Prosody
from emovote.pipeline.resources import Resources
from emovote.tasks import ClassificationTask
from emovote.training.fit import TrainingTargets, fit_voter

QUICK = {"config": "quick", "jobs": 1}


def test_each_repeat_is_the_run_that_its_seed_gives_alone(table, tmp_path):
    run = emovote.evaluate(table, tmp_path / "run", repeats=3, seed=4, split="random", folds=2, **QUICK)
    single_runs = [emovote.evaluate(table, seed=seed, split="random", folds=2, **QUICK) for seed in (4, 5, 6)]
    for repeat, single in zip(emovote.load_run(run.path).repeats, single_runs, strict=True):
        np.testing.assert_equal([vars(fold) for fold in repeat.folds], [vars(fold) for fold in single.folds])
    metrics, uars = (
        json.loads((run.path / "metrics.json").read_text()),
        [single.metrics["uar"] for single in single_runs],
    )
    assert [(repeat["seed"], repeat["uar"]) for repeat in metrics["repeats"]] == list(zip((4, 5, 6), uars, strict=True))
    assert (metrics["uar"], metrics["uar_deviation"]) == pytest.approx((np.mean(uars), np.std(uars, ddof=1)))
    assert [row["fold"] for row in read_csv(run.path / "predictions.csv")] == single_runs[0].fold_names.tolist()


def test_repeats_do_not_narrow_the_interval_as_more_speakers_would():
    run = simulate_run([1.0])
    scores = replace(run, later_folds=[run.folds] * 9).metrics["systems"]["r0"]
    assert scores["repeat_interval"] == pytest.approx(scores["uar_interval"])


def test_a_run_has_a_short_repr_and_a_frame(ann_run):
    assert repr(ann_run).startswith("<Run: paper-ann on synthetic.csv, UAR ")
    assert len(repr(ann_run)) < 100
    assert ann_run.to_frame().set_index("system").uar[ann_run.fusions[0]] == ann_run.metrics["uar"]


@pytest.fixture
def three_corpora(rows, tmp_path):
    """Only the first has sadness. All three tables have the same file name, as is common."""
    by_corpus = {"a": rows[:32], "b": rows[32:48], "c": rows[48:]}
    for name in by_corpus:
        (tmp_path / name).mkdir()
    return [
        write_table(
            tmp_path / name / "table.csv", [row for row in corpus_rows if name == "a" or row["emotion"] != "sadness"]
        )
        for name, corpus_rows in by_corpus.items()
    ]


def test_leaving_one_corpus_out(three_corpora):
    run = emovote.evaluate(three_corpora, split="corpus", **QUICK)
    assert [(fold.name, len(fold.train), len(fold.test)) for fold in run.folds] == [
        ("a/table.csv", 24, 24),
        ("b/table.csv", 36, 12),
        ("c/table.csv", 36, 12),
    ]
    assert list(run.metrics["by_corpus"]) == [fold.name for fold in run.folds]
    assert run.predictions["corpus"].equals(run.predictions["fold"])
    assert any("every other corpus lacks them: sadness (8)" in note for note in run.notes)


def test_several_corpora_are_pooled_or_train_for_a_test(three_corpora):
    assert len(emovote.evaluate(three_corpora, **QUICK).test_utterances) == 56
    (fold,) = emovote.evaluate(three_corpora[:2], test=three_corpora[2], **QUICK).folds
    assert (len(fold.train), len(fold.test)) == (36, 12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"split": "corpus"}, "name two or more"), ({"repeats": 0}, "between 1 and"), ({"repeats": 101}, "between 1 and")],
)
def test_invalid_split_options_raise(table, arguments, message):
    with pytest.raises(EmovoteError, match=message):
        emovote.evaluate(table, **arguments)


def fit_with_feature_selection(count, X, labels):
    targets = TrainingTargets(labels, np.arange(len(X)) // 2 % 4, {}, np.zeros(len(X), bool))
    return fit_voter(lambda: ClassificationTask(["a", "b"]).build_voter(RidgeClassifier(), count), X, targets, "folds")


def test_feature_selection_keeps_informative_features_and_skips_duplicates():
    labels = np.arange(200) % 2
    X = np.random.default_rng(0).normal(size=(200, 30))
    X[:, [7, 20]] += labels[:, None] * [2, 1.5]
    X[:, 8], X[:, 9] = X[:, 7], 5
    assert fit_with_feature_selection(2, X, labels)[0].selected_columns.tolist() == [7, 20]


def test_feature_selection_does_not_leak_into_inner_votes():
    """Among many pure-noise features, some correlate with any labels by chance."""
    labels, X = np.arange(80) % 2, np.random.default_rng(0).normal(size=(80, 3000))
    voter, votes = fit_with_feature_selection(20, X, labels)
    _, leaked_votes = fit_with_feature_selection(None, X[:, voter.selected_columns], labels)
    assert np.mean(votes.argmax(1) == labels) < 0.65 < 0.85 < np.mean(leaked_votes.argmax(1) == labels)


def test_a_run_reports_the_selected_features_and_a_model_stores_them(table, speech, tmp_path):
    recipe = {
        "features": {"prosody": {"steps": ["prosody", "zscore"], "prosody": {"analysis": "fast"}}},
        "recognizers": {"few": {"features": "prosody", "classifier": "ridge", "keep_features": 5}},
        "fusions": {"alone": {}},
    }
    run = emovote.evaluate(table, config=recipe, jobs=1)
    kept = run.metrics["kept_features"]["few"]
    assert sum(kept.values()) == pytest.approx(5)
    assert set(kept) < set(Prosody().get_feature_names_out())
    model = emovote.train(table, tmp_path / "model", config=recipe, split="none", jobs=1)
    assert emovote.load(tmp_path / "model").predict(speech) == model.predict(speech)


@pytest.mark.slow
def test_training_has_a_task_for_each_recognizer_of_each_fit_and_equal_results(table, speech, monkeypatch):
    counts, original_map = [], Resources.map

    def map_and_count(resources, function, tasks, mode, label=""):
        counts.extend([len(tasks)] if label == "Training" else [])
        return original_map(replace(resources, jobs=1), function, tasks, mode, label)

    emovote.train(table, overrides=SMALL_OVERRIDES["classic"], split="none", jobs=1)  # fills the feature cache
    monkeypatch.setattr(Resources, "map", map_and_count)
    monkeypatch.setattr("emovote.evaluation.cross_validation._MAX_ROWS_FOR_THREADS", 0)
    sequential, parallel = (emovote.train(table, overrides=SMALL_OVERRIDES["classic"], jobs=jobs) for jobs in (1, 32))
    assert counts == [5, 20]  # four folds and the final model, of four recognizers
    assert (sequential.card, sequential.predict(speech)) == (parallel.card, parallel.predict(speech))
