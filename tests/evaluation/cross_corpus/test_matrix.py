"""The cross-corpus matrix, on synthetic speech: what each cell tests, and that no test corpus leaks into training."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from support import add_ratings, encode_audio, read_csv, run_command, simulate_run, write_table, write_wav

import emovote
from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.corpus.datasets.synthetic import make_synthetic_corpus
from emovote.evaluation import cross_validation
from emovote.evaluation.cross_corpus import evaluator
from emovote.evaluation.cross_corpus.matrix import POOLED_ROW_NAME
from emovote.pipeline.extractor import FeatureExtractor

QUICK = {"config": "quick", "jobs": 1}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Three corpora of two speakers each. A third of the labels are wrong, so that no score is simply perfect."""
    table, rng = make_synthetic_corpus(tmp_path_factory.mktemp("six"), speaker_count=6), np.random.default_rng(0)
    rows = add_ratings([row | {"file": str(table.parent / row["file"])} for row in read_csv(table)])
    for row in rows[::3]:
        row["emotion"] = rng.choice(["anger", "happiness", "neutral", "sadness"])
    return {name: [row for row in rows if row["speaker"].endswith(str(n))] for n, name in enumerate("abc", 1)}


def write_tables(directory, **corpora):
    return [write_table(directory / f"{name}.csv", rows) for name, rows in corpora.items()]


def drop_labels(rows, *labels):
    return [row for row in rows if row["emotion"] not in labels]


def test_cells_are_what_evaluate_and_train_give_on_the_classes_they_share(corpora, tmp_path):
    respelt = [
        row | {"emotion": row["emotion"].replace("anger", "Angry")} for row in drop_labels(corpora["b"], "sadness")
    ]
    a, b, c = paths = write_tables(tmp_path, a=corpora["a"], b=respelt, c=drop_labels(corpora["c"], "neutral"))
    matrix = emovote.matrix(paths, tmp_path / "out", **QUICK)
    assert matrix.score("c.csv", "c.csv") == pytest.approx(emovote.evaluate(c, **QUICK).metrics["uar"])
    for row, training, test, shared in (
        ("a.csv", [a], b, ["anger", "happiness", "neutral"]),
        ("c.csv", [c], b, ["anger", "happiness"]),
        (POOLED_ROW_NAME, [b, c], a, ["anger", "happiness", "neutral", "sadness"]),
    ):
        model = emovote.train(training, split="none", **QUICK)
        respelling = {"Angry": "anger"} if test == b else {}
        scores = emovote.evaluate(test, model=model, classes=shared, merge=respelling, prior="equal", jobs=1).metrics
        cell, expected = matrix.cell(row, test.name), scores["systems"]["fusion:alone"]
        assert (cell.names, cell.utterances, cell.speakers_seen) == (shared, scores["utterances"], False)
        assert cell.chance == pytest.approx(1 / len(shared))
        assert [cell.scores["uar"], *cell.scores["uar_interval"]] == pytest.approx(
            [expected["uar"], *expected["uar_interval"]]
        )
    written = read_csv(tmp_path / "out" / "matrix.csv")
    assert list(written[0])[:3] == ["train", "test", "uar"]
    assert [float(row["uar"]) for row in written] == matrix.to_frame("grid").iloc[:, 1:].to_numpy().ravel().tolist()
    assert all((tmp_path / "out" / f"matrix.{suffix}").stat().st_size > 5000 for suffix in ("png", "svg", "pdf"))
    assert repr(matrix) == "<Matrix: UAR of quick across a.csv, b.csv, c.csv>"


def test_each_corpus_is_extracted_once_and_each_row_fitted_once(corpora, tmp_path, monkeypatch, cold_cache):
    extracted, fits = [], []
    compute, join = FeatureExtractor.compute, cross_validation.merge_partial_fits
    monkeypatch.setattr(
        FeatureExtractor, "compute", lambda self, speech: extracted.extend(speech) or compute(self, speech)
    )
    monkeypatch.setattr(
        cross_validation, "merge_partial_fits", lambda *arguments: fits.append(len(arguments[1])) or join(*arguments)
    )
    emovote.matrix(write_tables(tmp_path, **corpora), **QUICK)
    assert (len(extracted), fits) == (96, [32, 32, 32, 64, 64, 64])


def predict_last_corpus(corpora, directory, monkeypatch):
    """Return every other row's outputs for each recording of the last corpus."""
    outputs, original_predict = [], evaluator._predict_cell

    def record_outputs(model, task, dataset, test):
        fold = original_predict(model, task, dataset, test)
        if dataset.utterances[0].speaker.endswith("3"):
            outputs.extend(fold.fused.values())
        return fold

    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "_predict_cell", record_outputs)
        emovote.matrix(write_tables(directory, **corpora), **QUICK)
    return np.array(outputs)


def assert_no_leakage(corpora, directory, monkeypatch):
    before = predict_last_corpus(corpora, directory, monkeypatch)
    labels = np.random.default_rng(1).permutation([row["emotion"] for row in corpora["c"]])
    changed = [row | {"emotion": label} for row, label in zip(corpora["c"], labels, strict=True)]
    halves = np.array_split(load_audio(changed[5]["file"]), 2)
    changed[0]["file"] = write_wav(directory / "other.wav", 0.5 * np.concatenate(halves[::-1]))
    after = predict_last_corpus(corpora | {"c": changed}, directory, monkeypatch)
    np.testing.assert_allclose(after[:, 1:], before[:, 1:], atol=1e-5)
    return before, after


def test_a_test_corpus_does_not_affect_the_other_rows_models(corpora, tmp_path, monkeypatch):
    before, after = assert_no_leakage(corpora, tmp_path, monkeypatch)
    assert before.shape == (3, 32, 4)
    assert not np.allclose(after[:, 0], before[:, 0])


def test_a_planted_leak_is_detected(corpora, tmp_path, monkeypatch):
    """The pooled row trains on all corpora, while its provenance names only the others."""
    prepared, prepare, original_fit = [], evaluator.prepare_experiment, evaluator._fit_pooled_row

    def fit_leaky_row(others):
        return replace(original_fit(others), models=original_fit(prepared[-3:]).models)

    monkeypatch.setattr(
        evaluator, "prepare_experiment", lambda *a, **k: prepared.append(prepare(*a, **k)) or prepared[-1]
    )
    monkeypatch.setattr(evaluator, "_fit_pooled_row", fit_leaky_row)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_no_leakage(corpora, tmp_path, monkeypatch)


def test_duplicates_are_not_tested_and_seen_speakers_are_marked(corpora, tmp_path):
    def make_renamed_duplicate(row):
        duplicate = encode_audio(
            tmp_path / f"{len(list(tmp_path.iterdir()))}.flac", load_audio(row["file"]), "flac", "flac"
        )
        return row | {"file": duplicate, "speaker": f"not {row['speaker']}"}

    speaker_rows = [row for row in corpora["a"] if row["speaker"] == "male1"]
    remaining_rows = [row for row in corpora["a"] if row not in speaker_rows[:8]]
    same_name_rows = [row | {"speaker": row["speaker"].replace("3", "1")} for row in corpora["c"]]
    paths = write_tables(
        tmp_path,
        a=remaining_rows,
        b=corpora["b"] + [make_renamed_duplicate(row) for row in speaker_rows[:12]],
        c=same_name_rows,
        d=remaining_rows,
    )
    matrix = emovote.matrix(paths, tmp_path / "out", **QUICK)
    cell_counts = {
        (cell.train[0], cell.test[0]): (cell.copies, cell.utterances, cell.speakers_seen) for cell in matrix.cells[:16]
    }
    assert cell_counts["a", "b"] == (
        4,
        40,
        True,
    )  # only the duplicates reveal that the other eight have a training speaker
    assert cell_counts["b", "a"] == (4, 20, True)
    assert (cell_counts["a", "c"], cell_counts["b", "c"]) == ((0, 32, True), (0, 32, False))
    assert matrix.score("a.csv", "d.csv") is matrix.score(POOLED_ROW_NAME, "d.csv") is None
    first_row = read_csv(tmp_path / "out" / "grid.csv")[0]
    assert ["!" in first_row["a.csv"], "!" in first_row["c.csv"], first_row["d.csv"]] == [False, True, "none"]


def test_a_span_that_overlaps_a_training_span_is_not_tested(corpora, tmp_path):
    def with_time_range(rows, start, end):
        return [row | {"start": start, "end": end} for row in rows]

    a, b = (
        with_time_range(corpora["a"], 0, 0.8),
        with_time_range(corpora["b"], 0, 0.8) + with_time_range(corpora["a"][:5], 0.5, 1.2),
    )
    cell = emovote.matrix(write_tables(tmp_path, a=a, b=b), **QUICK).cell("a.csv", "b.csv")
    assert (cell.copies, cell.utterances) == (5, 32)


def test_embedded_audio_with_equal_names_is_not_a_duplicate(corpora):
    frames = [pandas.DataFrame(corpora[name]) for name in "ab"]
    for frame in frames:
        files = enumerate(frame.pop("file"))
        frame["audio"] = [{"bytes": Path(file).read_bytes(), "path": f"{index}.wav"} for index, file in files]
    assert [cell.utterances for cell in emovote.matrix(frames, **QUICK).cells] == [32] * 4


def test_official_partitions_are_respected_in_every_cell(corpora, tmp_path):
    partitioned = [row | {"split": "test" if row["speaker"] == "male1" else "train"} for row in corpora["a"]]
    a, b = paths = write_tables(tmp_path, a=partitioned, b=corpora["b"])
    matrix = emovote.matrix(paths, **QUICK)
    assert [cell.utterances for cell in matrix.cells] == [16, 32, 16, 32]
    assert matrix.score("a.csv", "b.csv") == pytest.approx(emovote.evaluate(a, test=b, **QUICK).metrics["uar"])


def test_a_cell_with_one_shared_class_has_no_score(corpora, tmp_path):
    b, c = drop_labels(corpora["b"], "neutral", "sadness"), drop_labels(corpora["c"], "anger", "sadness")
    cell = emovote.matrix(write_tables(tmp_path, a=corpora["a"], b=b, c=c), **QUICK).cell("b.csv", "c.csv")
    assert (cell.scores, cell.chance) == ({}, None)
    assert "only one class, 'happiness'" in cell.words


def test_the_command_on_regression_with_repeats(corpora, tmp_path):
    a, b = write_tables(tmp_path, a=corpora["a"], b=corpora["b"])
    options = ["--target", "arousal,valence", "--config", "quick", "--split", "random", "--repeats", 2, "--jobs", 1]
    printed = run_command("matrix", a, b, "--out", tmp_path / "out", *options).stdout
    diagonal, off_diagonal, _, _ = read_csv(tmp_path / "out" / "matrix.csv")
    shared_options = {"target": "arousal,valence", "repeats": 2, **QUICK}
    assert float(diagonal["ccc"]) == pytest.approx(
        emovote.evaluate(a, split="random", **shared_options).metrics["mean_ccc"]
    )
    assert float(off_diagonal["ccc_valence"]) == pytest.approx(
        emovote.evaluate(a, test=b, **shared_options).metrics["ccc"]["valence"]
    )
    assert f"{float(diagonal['ccc']):.3f}! (0.000)" in printed
    assert json.loads((tmp_path / "out" / "matrix.json").read_text())["repeats"] == 2


def test_invalid_inputs_raise_before_any_extraction(corpora, tmp_path, cold_cache):
    without_speakers = [{"file": row["file"], "emotion": row["emotion"]} for row in corpora["b"]]
    foreign = [row | {"emotion": row["emotion"][::-1]} for row in corpora["c"]]
    a, b, c = write_tables(tmp_path, a=corpora["a"], b=without_speakers, c=foreign)
    for sources, options, message in (
        ([a], {}, "two corpora or more"),
        ([a, b], {}, "b.csv: The corpus does not name each recording's speaker"),
        ([a, c], {}, "share fewer than two classes"),
        ([a, b], {"split": "corpus"}, "split for the diagonal"),
    ):
        with pytest.raises(EmovoteError, match=message):
            emovote.matrix(sources, **QUICK | options)
    assert not (cold_cache / "entries").exists()


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_of_matrix_select_and_compare_compiles_with_hostile_names(corpora, tmp_path):
    hostile = {"anger": r"\undefined{ 50% $x^", "sadness": "[1] a_b#~<", "neutral": "=怒り😀"}
    rows = [[row | {"emotion": hostile.get(row["emotion"], "*joy")} for row in corpora[name]] for name in "ab"]
    paths = write_tables(tmp_path, **{"[a] & $b_{": rows[0], "100% #ü^日本": rows[1]})
    emovote.matrix(paths, tmp_path / "matrix", **QUICK)
    run = replace(simulate_run([1, 1]), path=tmp_path / "r&d_{100%")
    emovote.compare(run, run, rules=["sum"], tables=tmp_path / "compare")
    emovote.select(run, tables=tmp_path / "select")
    tables_written = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("*/*.tex"))
    body = "".join(rf"\input{{{path}}}\par " for path in tables_written) + r"\includegraphics{matrix/matrix.pdf}"
    document = rf"\documentclass{{article}}\usepackage{{graphicx}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document)
    compiled = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, check=False
    )
    assert (len(tables_written), compiled.returncode) == (6, 0), compiled.stdout[-1000:]
