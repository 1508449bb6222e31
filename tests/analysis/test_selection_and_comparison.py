import json
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from support import SMALL_OVERRIDES, read_csv, run_command, simulate_regression_run, simulate_run, write_table

import emovote
from emovote import EmovoteError
from emovote.analysis.comparison import compare_default_pairs
from emovote.analysis.diagnostics import compute_contributions
from emovote.fusion import find_best_subsets
from emovote.recipes.loading import load_recipe


def combine_repeats(*runs):
    """Combine runs with the same utterances into the repeats of one run."""
    return replace(runs[0], later_folds=[run.folds for run in runs[1:]])


def with_new_noise(run, seed, skills):
    """Simulate a further repeat of a classification run, with different folds."""
    other = simulate_run(skills, seed)
    order = np.roll(np.arange(len(run.utterances)), 20 * seed)  # a multiple of 4 keeps the labels
    return replace(other, folds=[replace(fold, train=order[fold.train], test=order[fold.test]) for fold in other.folds])


@pytest.mark.parametrize("rule", ["sign", "logistic"])
def test_selection_among_random_recognizers_stays_at_chance(rule):
    runs = [simulate_run([0] * 10, seed) for seed in range(6)]
    assert np.mean([emovote.select(run, rule=rule).uar for run in runs]) == pytest.approx(0.25, abs=0.02)
    tested = np.stack([runs[0].probabilities(name) for name in runs[0].recognizers])
    assert (
        find_best_subsets(tested, runs[0].labels, "sign")[1].max() > 0.29
    )  # the biased score of selecting on the test set


def test_selection_finds_the_informative_recognizers():
    selection = emovote.select(simulate_run([0, 1.5, 0, 1.5, 0, 1.5]))
    assert selection.voters == ["r1", "r3", "r5"]
    assert selection.uar > selection.systems["everyone"]["uar"] > selection.best_single_uar


def test_the_selected_recipe_reproduces_its_voters_votes(ann_run, table, tmp_path):
    process = run_command("select", ann_run.path, "--rule", "sum", "--out", tmp_path / "mine.toml", "--json")
    selection, rerun = json.loads(process.stdout), emovote.evaluate(table, config=tmp_path / "mine.toml", jobs=1)
    assert rerun.recognizers == selection["voters"]
    assert np.array_equal(rerun.probabilities("fusion:selected"), ann_run.fuse_votes(selection["voters"], "sum"))
    assert (
        0
        < selection["sizes"][0]["cost"]
        < selection["sizes"][-1]["cost"]
        < 2 * ann_run.compute_cost(["prosody-bp", "supervector-bp"])
    )


def test_paper_ann_compares_its_vote_with_the_svm_fusion(ann_run):
    comparison = emovote.compare(ann_run.path)
    assert [(difference.first, difference.second) for difference in comparison.differences] == [
        ("fusion:ann", "fusion:svm"),
        ("fusion:ann", "best-single"),
    ]
    assert {"rule:logistic", "rule:borda", "prosody-bp"} <= set(comparison.systems)
    assert "too few speakers to tell" in run_command("compare", ann_run.path, "--pair", "svm,prosody-bp").stdout


def test_runs_join_by_utterance_and_must_share_folds(rows, tmp_path):
    def evaluate_rows(rows, config="quick", **options):
        corpus = write_table(tmp_path / "t.csv", rows)
        return emovote.evaluate(
            corpus, config=config, overrides=SMALL_OVERRIDES[config], jobs=1, **{"split": "loso"} | options
        )

    first, reversed_run = evaluate_rows(rows), evaluate_rows(rows[::-1], "classic")
    joined = emovote.compare(first, reversed_run, rules=["sum"], voters=["*/contours-ridge"])
    assert joined.systems["classic/prosody-ridge"]["uar"] == reversed_run.metrics["systems"]["prosody-ridge"]["uar"]
    summed = first.probabilities("contours-ridge") + reversed_run.probabilities("contours-ridge")[::-1]
    assert joined.systems["rule:sum"]["uar"] == pytest.approx(np.mean(summed.argmax(1) == first.labels))
    with pytest.raises(EmovoteError, match="did not test the same utterances"):
        emovote.compare(first, evaluate_rows(rows[1:]))
    with pytest.raises(EmovoteError, match="do not share their folds"):
        emovote.compare(first, evaluate_rows(rows, split="random"))
    with pytest.raises(EmovoteError, match="different labels"):
        emovote.compare(
            first, replace(first, utterances=[replace(utterance, label="anger") for utterance in first.utterances])
        )


def test_an_external_table_is_fused_and_needs_inner_votes_for_trained_rules(tmp_path):
    run = simulate_run([1, 1])

    def make_row(row, fold=""):
        probabilities = {f"P_{label}": 0.85 if label == run.utterances[row].label else 0.05 for label in run.classes}
        return {"file": f"elsewhere/{row}.wav", "inner_for": fold, **probabilities}

    lines = [make_row(row) for row in reversed(range(400))]
    comparison = emovote.compare(run, write_table(tmp_path / "theirs.csv", lines))
    assert comparison.systems["theirs/outside"]["uar"] == 1
    assert comparison.differences[0].verdict == "theirs/outside is better"
    assert "rule:logistic" not in comparison.systems
    with pytest.raises(EmovoteError, match="learns from inner votes"):
        emovote.compare(run, tmp_path / "theirs.csv", rules=["logistic"])
    with pytest.raises(EmovoteError, match="lacks 1 of the tested"):
        emovote.compare(run, write_table(tmp_path / "theirs.csv", lines[1:]))
    lines += [make_row(row, fold.name) for fold in run.folds for row in fold.train]
    assert emovote.compare(run, write_table(tmp_path / "theirs.csv", lines)).systems["rule:logistic"]["uar"] == 1


def test_selection_and_comparison_give_the_mean_of_the_repeats():
    skills = [0.5, 1, 0, 0.8]
    first = simulate_run(skills)
    singles = [first, with_new_noise(first, 1, skills), with_new_noise(first, 2, skills)]
    nested = [emovote.select(run).uar for run in singles]
    selection = emovote.select(combine_repeats(*singles))
    assert selection.uar == pytest.approx(np.mean(nested))
    assert selection.systems["selected"]["repeat_deviation"]["uar"] == pytest.approx(np.std(nested, ddof=1))
    assert selection.chosen_shares["r1"] == 1 > selection.chosen_shares["r2"]
    comparison, single_comparisons = (
        emovote.compare(combine_repeats(*singles), rules=["sum"]),
        [emovote.compare(run) for run in singles],
    )
    assert comparison.systems["rule:sum"]["uar"] == pytest.approx(
        np.mean([single.systems["rule:sum"]["uar"] for single in single_comparisons])
    )
    assert comparison.differences[0].difference == pytest.approx(
        np.mean([single.differences[0].difference for single in single_comparisons])
    )
    assert compare_default_pairs(combine_repeats(*singles)) == comparison.differences


def test_the_final_subset_uses_all_repeats_but_a_folds_subset_only_its_own_votes():
    first = simulate_run([0.6, 0])
    run = combine_repeats(first, with_new_noise(first, 1, [0, 4]))
    selection, alone = emovote.select(run, rule="sign"), emovote.select(first, rule="sign")
    assert (alone.voters, selection.voters) == (["r0"], ["r1"])
    assert (selection.fold_panels, selection.predicted) == (alone.fold_panels, alone.predicted)


def test_joined_runs_use_the_repeats_that_they_all_have():
    first = simulate_run([1, 1])
    three = combine_repeats(first, with_new_noise(first, 1, [2, 2]), with_new_noise(first, 2, [0, 0]))
    comparison = emovote.compare(three, combine_repeats(*three.repeats[:2]), rules=["sum"])
    expected = np.mean([repeat["uar"] for repeat in three.metrics["repeats"][:2]])
    assert comparison.systems["simulated/fusion:mean"]["uar"] == pytest.approx(expected)
    assert comparison.notes[0].startswith("Of the 3 repeats of simulated, this uses the first 2")
    with pytest.raises(EmovoteError, match="do not share their folds"):
        emovote.compare(three, combine_repeats(first, three.repeats[2]))


def test_regression_selection_drops_the_noisy_recognizers():
    selection = emovote.select(simulate_regression_run([0.5, 5, 0.5, 5]))
    assert (selection.rule, selection.voters) == ("mean", ["r0", "r2"])
    # The mean of two has a noise variance of 1/8, and after correcting the scale the CCC is the correlation.
    assert selection.score == pytest.approx((1 + 1 / 8) ** -0.5, abs=0.015)
    assert selection.as_json()["everyone_mean_ccc"] < 0.6


def test_the_selected_regression_recipe_reproduces_its_voters_values(ratings_run, rated_table, tmp_path):
    selection = emovote.select(ratings_run, tmp_path / "mine.toml")
    rerun = emovote.evaluate(rated_table, config=tmp_path / "mine.toml", target="arousal,valence", jobs=1)
    assert rerun.get_outputs("fusion:selected") == pytest.approx(ratings_run.fuse_votes(selection.voters, "stacking"))


@pytest.mark.parametrize("prefix", ["", "predicted_"])
def test_an_external_regression_table_is_compared_in_every_repeat(tmp_path, prefix):
    run = combine_repeats(*2 * [simulate_regression_run([1, 1])])
    lines = [
        {
            "utterance": utterance.id,
            **utterance.ratings,
            **{prefix + name: value + 1 for name, value in utterance.ratings.items()},
        }
        for utterance in run.utterances
    ]
    comparison = emovote.compare(run, write_table(tmp_path / "theirs.csv", lines))
    variances = run.y_true.var(0)  # the only error is an offset of 1
    expected = np.mean(2 * variances / (2 * variances + 1))
    assert (comparison.repeats, comparison.systems["theirs/outside"]["mean_ccc"]) == (2, pytest.approx(expected))
    assert [difference.first for difference in comparison.differences] == ["theirs/outside", "rule:mean"]
    with pytest.raises(EmovoteError, match="row 2: predicted values must be finite"):
        emovote.compare(run, write_table(tmp_path / "theirs.csv", [lines[0] | {prefix + "arousal": "inf"}, *lines[1:]]))
    with pytest.raises(EmovoteError, match="different classes or targets"):
        emovote.compare(run, simulate_run([1]))


def test_the_written_tables_match_the_frames(ann_run, tmp_path):
    selection = emovote.select(ann_run, tables=tmp_path / "select")
    assert read_csv(tmp_path / "select" / "selection.csv")[0]["UAR"] == f"{100 * selection.uar:.1f}"
    assert selection.to_frame()["size"].tolist() == list(range(1, 11))
    assert run_command("compare", ann_run.path, "--rule", "sum", "--tables", tmp_path / "compare").returncode == 0
    comparison, written = emovote.compare(ann_run, rules=["sum"]), read_csv(tmp_path / "compare" / "systems.csv")
    assert [row["macro-F1"] for row in written] == [f"{100 * f1:.1f}" for f1 in comparison.to_frame()["macro_f1"]]
    assert comparison.to_frame("differences")["second"].tolist() == ["fusion:svm", "best-single"]
    assert max(len(repr(selection)), len(repr(comparison))) < 350
    with pytest.raises(EmovoteError, match="Pass `overwrite=True`"):
        emovote.compare(ann_run, tables=tmp_path / "compare")
    with pytest.raises(EmovoteError, match="also an input"):
        emovote.select(ann_run, tables=ann_run.path, overwrite=True)


def test_a_regression_sweep_gives_the_mean_of_its_repeats(rated_table, tmp_path):
    options = {"config": "quick", "target": "arousal,valence", "split": "random", "folds": 2, "repeats": 2, "jobs": 1}
    runs = emovote.sweep(rated_table, "recognizers.contours-ridge.alpha", [0.1, 100], tmp_path, **options)
    decision, scores = (
        read_csv(tmp_path / "sweep.csv")[0],
        [repeat["mean_ccc"] for repeat in runs["100"].metrics["repeats"]],
    )
    assert (decision["100"], decision["SD at 100"]) == (f"{np.mean(scores):.3f}", f"{np.std(scores, ddof=1):.3f}")
    assert (tmp_path / "sweep.pdf").read_bytes().startswith(b"%PDF")


def test_the_best_recognizer_has_the_largest_contribution():
    run = simulate_run([0.5, 2, 0, 1])
    added = compute_contributions(run)
    assert (max(added, key=added.get), min(added, key=added.get)) == ("r1", "r2")


def replace_decision(run, **options):
    return replace(run, recipe={"name": "simulated", "fusions": {"mean": {"voters": ["*"], **options}}})


@pytest.mark.parametrize("target", [None, "arousal,valence"])
def test_select_uses_and_writes_the_options_of_the_deciding_fusion(table, rated_table, tmp_path, target):
    options = {"expected": {"prosody-ridge": 30.0, "contours-ridge": 0.0}, "ties": "listed", "rank_by": "accuracy"}
    overrides = SMALL_OVERRIDES["classic"] | {"fusions": {"decision": {"rule": "logistic", **options}}}
    corpus = rated_table if target else table
    run = emovote.evaluate(corpus, overrides=overrides, target=target, jobs=1)
    selection = emovote.select(run, tmp_path / "selected.toml")
    assert selection.systems["everyone"][run.task.score_key] == pytest.approx(run.metrics[run.task.score_key])
    fusion = tomllib.loads((tmp_path / "selected.toml").read_text())["fusions"]["selected"]
    assert (fusion["ties"], fusion["rank_by"]) == ("listed", "accuracy")
    assert fusion["expected"] == {voter: options["expected"].get(voter, 1) for voter in selection.voters}
    assert load_recipe(tmp_path / "selected.toml").fusions["selected"].weights == tuple(fusion["expected"].values())


def test_select_scores_subsets_under_the_expected_weights():
    run = simulate_run([1, 2])
    default = emovote.select(replace_decision(run, rule="logistic"))
    misled = emovote.select(replace_decision(run, rule="logistic", expected={"r0": 100}))
    assert misled.systems["everyone"]["uar"] < default.systems["everyone"]["uar"] - 0.02


def test_select_breaks_ties_by_the_listed_order():
    """Two voters that disagree are tied under the sign rule, so the first one decides."""
    run = simulate_run([2, 0])
    selection = emovote.select(replace_decision(run, rule="sign", ties="listed", voters=["r1", "r0"]))
    assert selection.systems["everyone"]["uar"] == pytest.approx(run.metrics["systems"]["r1"]["uar"])
    assert selection.sizes[-1]["voters"] == ["r1", "r0"]


@pytest.mark.parametrize(("rank_by", "expected_score"), [("uar", 0.75), ("accuracy", 0.5)])
def test_the_subset_search_ranks_voters_by_the_requested_score(rank_by, expected_score):
    labels = np.array([0] * 8 + [1] * 2)
    votes = np.eye(2)[[[0] * 10, [0] * 4 + [1] * 6]]  # accuracy 0.8 and 0.6; UAR 0.5 and 0.75
    assert find_best_subsets(votes, labels, "sign", rank_by=rank_by)[1][-1] == expected_score
