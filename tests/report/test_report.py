"""The tables, figures and methods of a run's report, and the data of its page. See also test_report_page.py."""

import base64
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import f1_score, recall_score
from support import RATE, read_csv, simulate_regression_run, simulate_run, synthesize_tone, write_wav
from support.report import FUSIONS, INJECTION_LABELS, simulate_repeated_run, with_classes, with_recipe, write_run_to

from emovote.analysis.comparison import compare_default_pairs
from emovote.analysis.diagnostics import rank_errors
from emovote.analysis.subset_explorer import explore_plan, explore_subsets
from emovote.audio import load_audio
from emovote.corpus.records import Utterance
from emovote.recipes.loading import load_recipe
from emovote.report.run import page
from emovote.report.run.definitions import summarize_key_results
from emovote.report.run.methods import (
    Citation,
    compose_methods,
    format_bibtex,
    format_latex,
    format_plain_text,
    load_bibliography,
)
from emovote.report.tables import Table

NON_ASCII_LABELS = ["Ärger", "złość ą", "гнев", "怒り", "غضب", "রাগ", "😠", '[a]*`"~^|\x01']


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def run_program(*command, directory):
    process = subprocess.run(
        command, cwd=directory, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    assert process.returncode == 0, process.stdout[-1500:]
    return process.stdout


def compile_latex(directory, body):
    (directory / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}")
    return run_program("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper", directory=directory)


@pytest.fixture(scope="module")
def special_characters_run(tmp_path_factory):
    run = with_classes(
        simulate_run([1, 1.5, 2], classes=12, utterances_per_speaker=24), INJECTION_LABELS + NON_ASCII_LABELS
    )
    run = replace(run, corpus="100% {корпус} #1", known_corpora=["EMO-DB"])
    return write_run_to(with_recipe(run, {"vote": {}}), tmp_path_factory.mktemp("special"))


def test_exports_escape_user_text(special_characters_run):
    for path in [
        special_characters_run.path / "predictions.csv",
        *(special_characters_run.path / "tables").glob("*.csv"),
    ]:
        assert not [cell for row in read_csv(path) for cell in (*row, *row.values()) if cell.startswith(("=", "@"))]
    assert "'=1+1" in {row["class"] for row in read_csv(special_characters_run.path / "tables" / "classes.csv")}
    latex = (special_characters_run.path / "tables" / "classes.tex").read_text("utf-8")
    assert r"50\% \textbackslash{}input\{x\} \& \$\_\#" in latex
    assert r"\romanized{гнев}{gnev}" in latex
    figure = ElementTree.parse(special_characters_run.path / "figures" / "confusion-fusion-vote.svg")
    assert {*INJECTION_LABELS, "怒り"} <= set(figure.getroot().itertext())


@require_program("pdflatex")
@require_program("bibtex")
def test_the_tables_figures_and_methods_compile_as_a_paper(special_characters_run, tmp_path):
    directory = shutil.copytree(special_characters_run.path, tmp_path / "run")
    commands = [rf"\input{{tables/{path.name}}}\par " for path in (directory / "tables").glob("*.tex")]
    commands += [
        rf"\pdfximage{{figures/{path.name}}}\pdfrefximage\pdflastximage " for path in directory.glob("*/*.pdf")
    ]
    compile_latex(directory, "".join(commands) + r"\input{methods}\bibliographystyle{plain}\bibliography{references}")
    assert "arning" not in run_program("bibtex", "paper", directory=directory)
    assert "Burkhardt" in (directory / "paper.bbl").read_text("utf-8")


@require_program("pdflatex")
@require_program("bibtex")
def test_every_character_and_every_reference_compiles(tmp_path):
    letters = "".join(map(chr, [*range(0x600), *range(0x1E00, 0x2200), 0x6012, 0xD800, 0xFEFF, 0x1F620]))
    rows = [[letters[start : start + 16]] for start in range(0, len(letters), 16)]
    Table("", ["letters"], rows).export(tmp_path / "letters")
    prose = [Citation(key) for key in load_bibliography()]
    (tmp_path / "all.bib").write_text(format_bibtex(prose), "utf-8")
    body = rf"\input{{letters}}{format_latex(prose)}\bibliographystyle{{plain}}\bibliography{{all}}"
    compile_latex(tmp_path, body)
    assert "arning" not in run_program("bibtex", "paper", directory=tmp_path)
    compile_latex(tmp_path, body)


@require_program("pdftotext")
def test_pdf_and_svg_contain_the_same_text(special_characters_run):
    figures = special_characters_run.path / "figures"
    assert {path.stem for path in figures.glob("*.pdf")} == {path.stem for path in figures.glob("*.svg")}
    svg_words = " ".join(ElementTree.parse(figures / "results.svg").getroot().itertext()).split()
    assert set(run_program("pdftotext", "-layout", "results.pdf", "-", directory=figures).split()) == set(svg_words)
    pdf_text = run_program("pdftotext", "confusion-fusion-vote.pdf", "-", directory=figures)
    assert all(name in pdf_text for name in ("Ärger", "złość", "гнев", ":angry:"))


def test_the_results_table_has_macro_f1_and_the_folds_mean_and_deviation(special_characters_run):
    y_pred = special_characters_run.get_outputs("fusion:vote").argmax(1)
    folds = [special_characters_run.fold_names == fold.name for fold in special_characters_run.folds]
    uars = [100 * recall_score(special_characters_run.y_true[rows], y_pred[rows], average="macro") for rows in folds]
    row = read_csv(special_characters_run.path / "tables" / "results.csv")[0]
    assert row["macro-F1"] == f"{100 * f1_score(special_characters_run.y_true, y_pred, average='macro'):.1f}"
    assert row["UAR by fold"] == f"{np.mean(uars):.1f} ± {np.std(uars, ddof=1):.1f}"


def test_with_repeats_the_table_has_their_mean_and_deviation(tmp_path):
    run = write_run_to(with_recipe(simulate_repeated_run([1, 1], 3), {"mean": {"rule": "sum"}}), tmp_path)
    y_pred = [repeat.get_outputs("fusion:mean").argmax(1) for repeat in run.repeats]
    uars = [100 * recall_score(run.y_true, predictions, average="macro") for predictions in y_pred]
    row = read_csv(tmp_path / "tables" / "results.csv")[0]
    assert float(row["UAR"]) == pytest.approx(np.mean(uars), abs=0.051)
    assert float(row["SD over seeds"]) == pytest.approx(np.std(uars, ddof=1), abs=0.051)
    assert [float(row["UAR"]) for row in read_csv(tmp_path / "tables" / "repeats.csv")] == pytest.approx(
        uars, abs=0.051
    )
    assert "repeated with the seeds 0, 1 and 2" in (tmp_path / "methods.txt").read_text("utf-8")


@pytest.mark.parametrize(
    ("skills", "speakers", "ann", "svm", "expected"),
    [
        ([1, 1, 1, 1], 10, "*", "r0", ["Yes.", "ANN fusion."]),
        ([2, 0, 0, 0], 10, "r[123]", "r0", ["No, it did worse.", "SVM fusion."]),
        ([2, 0, 0, 0], 10, "r0", "r0", ["Not significantly.", "No significant difference."]),
        ([1, 1, 1, 1], 5, "*", "r0", ["Too few speakers to test."] * 2),
    ],
)
def test_the_findings_follow_the_paired_tests(skills, speakers, ann, svm, expected):
    fusions = {"ann": {"voters": [ann], "rule": "sum"}, "svm": {"voters": [svm], "rule": "sum"}}
    run = with_recipe(simulate_run(skills, speakers=speakers), fusions)
    conclusions = [
        finding.conclusion
        for finding in summarize_key_results(run, load_recipe(run.recipe), compare_default_pairs(run))
    ]
    assert conclusions == ["fusion:ann.", *expected]


def test_methods_describe_the_run_and_cite_only_what_it_used(ann_run):
    text = format_plain_text(compose_methods(ann_run, load_recipe(ann_run.recipe), 2))
    expected_phrases = [
        "64 utterances of 4 speakers",
        "one fold per speaker",
        "unseen",
        "threshold of 0.6",
        "(Xu et al. 2009)",
    ]
    assert [
        phrase for phrase in (*expected_phrases, f"numpy {np.__version__}", "Parselmouth") if phrase not in text
    ] == []
    assert not re.search("torch|Burkhardt|Radford|regressor|[{}]", text)


@pytest.mark.parametrize(
    "simulated", [simulate_repeated_run([0.6, 1, 0.3, 0.8, 1, 0.7], 2), simulate_regression_run([1, 2, 1, 3, 2])]
)
def test_an_explored_subset_has_the_score_of_a_fusion_of_its_voters(simulated):
    run = with_recipe(simulated, FUSIONS)
    recipe = load_recipe(run.recipe)

    def compute_mean_score(run, system):
        return np.mean([run.task.score(repeat.y_true, repeat.get_outputs(system)) for repeat in run.repeats])

    explored = {name: explore_plan(run, recipe, name, plan).scores for name, plan in recipe.fusions.items()}
    for name, plan in recipe.fusions.items():
        assert explored[name][frozenset(plan.voters)] == pytest.approx(compute_mean_score(run, f"fusion:{name}"))
    others = {
        "ann": FUSIONS["ann"] | {"voters": ["r0", "r2", "r3", "r4"]},
        "fixed": FUSIONS["fixed"] | {"voters": ["r3", "r0"]},
        "svm": FUSIONS["svm"] | {"voters": ["r0", "r4"]},
        "given": {"voters": ["r0", "r2"], "weights": [1, 2.5]},
        "logistic": FUSIONS["logistic"] | {"voters": ["r2", "r3"]},
    }
    other_run = with_recipe(simulated, others)
    for name, plan in others.items():
        assert explored[name][frozenset(plan["voters"])] == pytest.approx(
            compute_mean_score(other_run, f"fusion:{name}")
        )


def test_a_saved_models_fusion_is_explored_without_out_of_fold_predictions():
    run = with_recipe(simulate_run([1, 2]), {"logistic": {"rule": "logistic"}})
    for fold in run.folds:
        fold.train, fold.inner = fold.train[:0], {name: votes[:0] for name, votes in fold.inner.items()}
    fusion, sign, _ = explore_subsets(run, load_recipe(run.recipe))
    assert fusion.scores == {frozenset(["r0", "r1"]): run.metrics["uar"]}
    assert len(sign.scores) == 3


def test_listed_errors_interleave_the_folds_and_cover_every_cell():
    folds = np.repeat(["a", "b", "c"], 1000)
    magnitudes = np.linspace(1, 0, 3000)
    cells = np.where(np.arange(3000) == 2999, 7, np.arange(3000) % 2)
    listed = rank_errors(magnitudes, folds, cells)
    assert listed[:6].tolist() == [0, 1000, 2000, 1, 1001, 2001]
    assert listed[-1] == 2999
    assert len(listed) < 100


@pytest.mark.parametrize(("classes", "max_bytes"), [(8, 400_000), (100, 600_000)])
def test_a_large_runs_page_stays_small(classes, max_bytes, tmp_path):
    run = with_recipe(
        simulate_run([1], speakers=250, utterances_per_speaker=24, classes=classes), {"mean": {"rule": "sum"}}
    )
    assert (write_run_to(run, tmp_path).path / "report.html").stat().st_size < max_bytes
    assert len(read_csv(tmp_path / "tables" / "speakers.csv")) == 250


def test_an_audio_url_is_relative_and_has_the_time_range(tmp_path):
    utterance = Utterance("a", str(tmp_path / "corpus" / "http:a #1?.wav"), start=1.5, end=2)
    assert page.build_audio_url(utterance, tmp_path / "run") == "../corpus/http%3Aa%20%231%3F.wav#t=1.500,2.000"


def test_an_embedded_clip_has_the_time_range_and_channel_of_its_utterance(tmp_path, monkeypatch):
    channels = np.column_stack([synthesize_tone(200, 2), np.concatenate([synthesize_tone(300), synthesize_tone(500)])])
    utterance = Utterance("a", str(write_wav(tmp_path / "a.wav", channels)), start=1, end=2, channel=2)
    clips = page.encode_audio_clips([Utterance("missing", str(tmp_path / "missing.wav")), utterance])
    assert list(clips) == ["a"]
    samples = load_audio(base64.b64decode(clips["a"].partition(",")[2]))
    assert len(samples) / RATE == pytest.approx(1, abs=0.15)
    assert np.abs(np.fft.rfft(samples, RATE)).argmax() == 500
    monkeypatch.setattr(page, "MAX_EMBEDDED_BYTES", 1.5 * len(clips["a"]))
    assert list(page.encode_audio_clips([utterance, replace(utterance, id="b")])) == ["a"]


def test_a_regression_report_has_its_scores_and_figures(tmp_path):
    simulated = simulate_regression_run([0.5, 1])
    partly_rated = replace(simulated.utterances[0], ratings={"arousal": np.nan, "valence": 3.0})
    simulated.utterances[0] = partly_rated
    run = write_run_to(with_recipe(simulated, {"vote": {"rule": "logistic"}}), tmp_path)
    rated, predicted = run.y_true[1:, 0], run.get_outputs("fusion:vote")[1:, 0]
    rows = read_csv(tmp_path / "tables" / "targets.csv")
    arousal = {row["measure"]: row["value"] for row in rows if row["target"] == "arousal"}
    assert arousal["Pearson's r"] == f"{np.corrcoef(rated, predicted)[0, 1]:.3f}"
    assert arousal["MAE"] == f"{np.abs(rated - predicted).mean():.3f}"
    figures = {path.stem: path.read_text("utf-8") for path in (tmp_path / "figures").glob("*.svg")}
    assert {"predicted-2-valence", "speakers-1-arousal", "plane", "error-correlation"} <= set(figures)
    assert figures["predicted-1-arousal"].count("<circle") == 399 + 10  # with the speakers' means
    assert "It is non-negative stacking over r0 and r1" in (tmp_path / "report.html").read_text("utf-8")
