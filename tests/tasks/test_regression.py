"""The regression task: parsing ratings, metrics, output columns and leakage."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr
from support import SMALL_OVERRIDES, add_ratings, read_csv, write_table

import emovote
from emovote import EmovoteError
from emovote.api.arguments import read_corpora
from emovote.tasks import RegressionTask

SINGLE_TARGET_TASK = RegressionTask(["a"])
NAN = np.nan


def to_column(*values):
    return np.array(values, float)[:, None]


@pytest.mark.parametrize(
    ("y_pred", "ccc", "pearson", "mae"),
    [
        # The ratings 1, 2, 3, 4 have the mean 2.5 and the variance 1.25.
        ((1, 2, 3, 4), 1, 1, 0),
        ((2, 3, 4, 5), 2.5 / (2.5 + 1), 1, 1),
        ((1.75, 2.25, 2.75, 3.25), 1.25 / (1.25 + 0.3125), 1, 0.5),
        ((4, 3, 2, 1), -1, -1, 2),
        ((2, 1, 4, 3), 1.5 / 2.5, 0.6, 1),
        ((0.1, 0.1, 0.1, 0.1), 0, 0, 2.4),
        # A rejected row counts as 2.5, which gives 2.5, 2, 3, 4: mean 2.875, variance 35/64, covariance 11/16.
        ((NAN, 2, 3, 4), (11 / 8) / (1.25 + 35 / 64 + 0.375**2), (11 / 16) / (1.25 * 35 / 64) ** 0.5, 0.375),
    ],
)
def test_metrics_match_hand_computed_values(y_pred, ccc, pearson, mae):
    scores = SINGLE_TARGET_TASK.compute_summary_metrics(to_column(1, 2, 3, 4, NAN), to_column(*y_pred, 9))
    assert [scores[key]["a"] for key in ("ccc", "pearson", "mae")] == pytest.approx([ccc, pearson, mae])


@given(st.integers(0, 1000), st.integers(3, 40))
def test_per_speaker_statistics_sum_to_the_pooled_score(seed, row_count):
    rng, task = np.random.default_rng(seed), RegressionTask(["a", "b"])
    y_true, groups = rng.normal(50, 9, (row_count, 2)), rng.integers(4, size=row_count)
    y_pred = y_true + rng.normal(1, 5, y_true.shape)
    assert task.score_statistics(task.compute_statistics(y_true, y_pred, groups, 4).sum(0)) == pytest.approx(
        task.score(y_true, y_pred)
    )
    assert task.compute_summary_metrics(y_true, y_pred)["pearson"]["b"] == pytest.approx(
        pearsonr(y_true[:, 1], y_pred[:, 1])[0]
    )


def test_the_interval_covers_the_true_ccc_though_speakers_have_offsets():
    """Ratings of variance 1, and errors of variance 0.5, half of which is the speaker's: CCC is 2 / 2.5."""
    rng, speakers, covered = np.random.default_rng(1), np.repeat(np.arange(40), 30), np.zeros(2)
    for _ in range(200):
        y_true = rng.normal(size=(1200, 1))
        y_pred = y_true + rng.normal(0, 0.5, (40, 1))[speakers] + rng.normal(0, 0.5, (1200, 1))
        intervals = [
            SINGLE_TARGET_TASK.compute_confidence_interval(y_true, y_pred, groups)
            for groups in (speakers, np.arange(1200))
        ]
        covered += [low <= 0.8 <= high for low, high in intervals]
    by_speaker, by_utterance = covered / 200
    assert by_utterance < 0.7 < 0.9 < by_speaker < 0.99


def test_the_half_width_is_the_conformal_quantile_and_needs_nine_errors():
    assert SINGLE_TARGET_TASK.compute_half_widths(to_column(*[0] * 19), to_column(*range(-19, 0))) == [18]
    assert np.isnan(SINGLE_TARGET_TASK.compute_half_widths(to_column(*[0] * 8), to_column(*range(8)))).all()


def parse_ratings(tmp_path, speech, cells):
    rows = [
        {"file": speech, "start": index / 100, "end": 1, "Arousal": cell, "valence": 1}
        for index, cell in enumerate(cells)
    ]
    (corpus,) = read_corpora([write_table(tmp_path / "t.csv", rows)], {"target": "AROUSAL, valence"}, tmp_path)
    return [utterance.ratings["AROUSAL"] for utterance in corpus.utterances]


def test_common_number_formats_and_missing_values_are_parsed(tmp_path, speech):
    cells = ["3", " 3,5 ", "-.5", "\u22121", "+2", "1e-1", "\uff13", "", "NA", "n/a", "nan", "-", "#DIV/0!"]
    np.testing.assert_equal(parse_ratings(tmp_path, speech, cells), [3, 3.5, -0.5, -1, 2, 0.1, 3, *[NAN] * 6])


@pytest.mark.parametrize("cell", ["high", "3-4", "inf", "1,000.5", "1e999"])
def test_a_non_numeric_rating_is_rejected_with_its_row(tmp_path, speech, cell):
    with pytest.raises(EmovoteError, match=r"t\.csv, \w+ 3: its arousal is"):
        parse_ratings(tmp_path, speech, ["1", cell])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "arousal"}, "ratings and not classes. For regression, name that column with `target`"),
        ({"target": "emotion"}, "not a number.*use `label`"),
        ({"target": "arousl"}, "Did you mean 'arousal'"),
        ({"target": "arousal,Arousal"}, "twice"),
        ({"target": "arousal", "base": "built-in"}, "`base` is for classes"),
        ({"target": "arousal", "model": "built-in"}, "is a classifier"),
    ],
)
def test_invalid_options_are_rejected_before_audio_is_read(rated_table, monkeypatch, arguments, message):
    monkeypatch.setattr("emovote.evaluation.dataset_builder.Dataset", None)  # no audio is read first
    with pytest.raises(EmovoteError, match=message):
        emovote.evaluate(rated_table, **arguments)


@pytest.mark.parametrize("name", ["x_low", "X_High", "predicted_x"])
def test_a_target_named_like_an_output_column_of_another_is_rejected(rows, tmp_path, name):
    table = write_table(
        tmp_path / "t.csv", [row | {"x": row["arousal"], name: row["valence"]} for row in add_ratings(rows)]
    )
    for targets in (["x", name], [name, "x"]):
        with pytest.raises(EmovoteError, match=f"'{name}' is an output column of 'x'"):
            emovote.train(table, target=targets, config="quick", split="none", jobs=1)
    assert (
        emovote.train(table, target=["arousal", name], config="quick", split="none", jobs=1).card["utterances"][name]
        == 64
    )


def test_corpora_on_different_scales_are_rejected(rows, tmp_path):
    rated = add_ratings(rows)
    percent = [row | {"arousal": 20 * row["arousal"]} for row in rated[32:]]
    tables = [write_table(tmp_path / "a.csv", rated[:32]), write_table(tmp_path / "b.csv", percent)]
    with pytest.raises(EmovoteError, match=r"'arousal' ranges from .* in a\.csv, but .* Convert both to one scale"):
        emovote.evaluate(tables, target="arousal")


def test_a_regression_run_is_saved_with_its_metrics_and_columns(rows, tmp_path):
    rated = add_ratings(rows)
    for row in rated[::3]:
        row["valence"] = ""
    rated[1] |= {"arousal": "", "valence": ""}
    table = write_table(tmp_path / "t.csv", rated)
    run = emovote.evaluate(table, tmp_path / "run", target="arousal,valence", config="quick", jobs=1)
    predictions, metrics = read_csv(run.path / "predictions.csv"), json.loads((run.path / "metrics.json").read_text())
    assert (len(predictions), [issue.reason for issue in run.left_out]) == (63, ["it has no rating"])
    assert metrics["systems"][metrics["decision"]]["rated"] == {"arousal": 63, "valence": 41}
    for name in ("arousal", "valence"):
        x, y = np.array([(row[name], row[f"predicted_{name}"]) for row in predictions if row[name]], float).T
        ccc = 2 * np.cov(x, y, bias=True)[0, 1] / (x.var() + y.var() + (x.mean() - y.mean()) ** 2)
        assert metrics["ccc"][name] == pytest.approx(ccc, abs=1e-5)
    assert metrics["ccc"]["arousal"] > 0.6
    assert read_csv(run.path / "tables" / "results.csv")[0]["CCC"] == f"{metrics['mean_ccc']:.3f}"
    assert emovote.load_run(run.path).metrics == run.metrics


def test_a_classification_rule_is_replaced_by_a_regression_rule_with_a_note(ratings_run):
    assert list(ratings_run.metrics["rules"].values()) == ["stacking"]
    assert any("used stacking in place of" in note for note in ratings_run.notes)


@pytest.mark.parametrize("recipe", ["paper-ann", "dscnn"])
def test_built_in_recipes_support_regression(rated_table, recipe):
    options = {"config": recipe, "overrides": SMALL_OVERRIDES[recipe], "split": "holdout", "jobs": 1}
    run = emovote.evaluate(rated_table, target="arousal", **options)
    assert all(np.isfinite(run.get_outputs(system)).all() for system in run.systems)
    assert recipe == "dscnn" or run.metrics["ccc"]["arousal"] > 0.6  # 2 epochs are too few for a CNN


def predict_first_fold(rows, path):
    options = {"target": "arousal,valence", "overrides": SMALL_OVERRIDES["classic"], "split": "column", "jobs": 1}
    fold = emovote.evaluate(write_table(path, rows), **options).folds[0]
    return fold.votes, fold.fused, fold.inner, fold.margins


def test_ratings_of_the_test_fold_do_not_leak(rows, tmp_path):
    rated = add_ratings(rows)
    before = predict_first_fold(rated, tmp_path / "a.csv")
    for index, row in enumerate(row for row in rated if row["fold"] == "1"):
        row |= {"arousal": 10 + index, "valence": "" if index % 2 else -index}
    np.testing.assert_equal(predict_first_fold(rated, tmp_path / "b.csv"), before)
    next(row for row in rated if row["fold"] == "2")["arousal"] = 9
    with pytest.raises(AssertionError):
        np.testing.assert_equal(predict_first_fold(rated, tmp_path / "c.csv"), before)
