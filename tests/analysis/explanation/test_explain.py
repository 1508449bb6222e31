"""`explain`, checked against planted differences, shuffled labels and independently computed statistics."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter
from support import RATE, ROOT, read_csv, write_table, write_wav

import emovote
from emovote.analysis.explanation.differences import CONTRAST_BUILDERS, estimate_contrasts
from emovote.analysis.explanation.prosodic_statistics import FEATURE_GROUPS, get_feature_group, get_unit
from emovote.analysis.significance import ResamplingGroups
from emovote.cli.commands import app
from emovote.core.errors import EmovoteError
from emovote.evaluation.run_file import save_run
from emovote.features.acoustic.prosody import FEATURE_NAMES

SPEAKERS, TAKES = 8, 4
VOWELS = [(700, 1200, 2500, 3500), (450, 1900, 2600, 3600), (500, 900, 2400, 3400), (600, 1600, 2500, 3500)]
ODD_LABEL = "$high_50% & <b>$"
# Like `classic`, it normalises the level, and has a recognizer that cannot be ablated.
RECIPE = {
    "segmenter": {"speech_only": False},
    "features": {
        "prosody": {"steps": ["prosody", "zscore"], "prosody": {"analysis": "fast", "normalize_level": True}},
        "contours": {"steps": ["contours", "zscore"]},
    },
    "recognizers": {
        "prosody-ridge": {"features": "prosody", "classifier": "ridge"},
        "contours-ridge": {"features": "contours", "classifier": "ridge"},
    },
    "fusions": {"sum": {"rule": "sum"}},
}


def synthesize_vowel(rng, formants, pitch_hz):
    """Synthesize a vowel with vibrato through four formant resonators, at unit power."""
    time = np.arange(int(rng.uniform(0.5, 0.6) * RATE)) / RATE
    phase = 2 * np.pi * np.cumsum(pitch_hz * (1 + 0.06 * np.sin(9 * time + rng.uniform(0, 6)))) / RATE
    samples = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, int(5000 / pitch_hz)))
    samples += rng.normal(0, 0.02, len(time))
    for formant in formants:
        samples = lfilter([1], [1, -2 * 0.97 * np.cos(2 * np.pi * formant / RATE), 0.97**2], samples)
    samples *= np.sin(np.pi * time / time[-1]) ** 0.3
    return samples / samples.std()


def write_corpus(directory, styles, level=lambda samples: samples):
    """`styles` has each class's pitch and amplitude factors. Speakers differ in both far more than takes do."""
    rng, rows = np.random.default_rng(0), []
    for speaker, label, take in product(range(SPEAKERS), styles, range(TAKES)):
        pitch, gain = np.array(styles[label]) * rng.uniform(0.96, 1.04, 2)
        samples = synthesize_vowel(rng, VOWELS[take], (110 + 4 * speaker) * pitch) * gain * (0.01 + 0.005 * speaker)
        file = write_wav(directory / "audio" / f"s{speaker}" / f"{len(rows)}.wav", level(samples))
        rows.append({"file": file, "speaker": f"s{speaker}", "emotion": label, "arousal": round(5 * pitch, 2)})
    return rows


def evaluate_and_reload(rows, directory, **options):
    table = write_table(directory / "table.csv", rows)
    save_run(emovote.evaluate(table, config=RECIPE, folds=2, jobs=1, **options), directory / "run")
    return emovote.load_run(directory / "run")


@pytest.fixture(scope="module")
def pitch_rows(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("pitch"), {"neutral": (1, 1), ODD_LABEL: (1.4, 1), "low": (0.8, 1)})


@pytest.fixture(scope="module")
def pitch_run(pitch_rows, tmp_path_factory):
    return evaluate_and_reload(pitch_rows, tmp_path_factory.mktemp("pitch-run"))


@pytest.fixture(scope="module")
def explained(pitch_run):
    return emovote.explain(pitch_run.path, pitch_run.path / "explanation", jobs=1)


def test_where_only_pitch_differs_it_names_pitch_and_nothing_else(explained):
    assert explained.sentences == [f"{ODD_LABEL}: higher", "low: lower"]
    mean_pitch_hz = 110 + 4 * (SPEAKERS - 1) / 2
    pitch = explained.differences_by_name["low"]["pitch_median"]
    assert pitch.low < -0.2 * mean_pitch_hz < pitch.high < 0
    assert {result.group for result in explained.losses if result.clear} <= {"pitch"}
    assert max(explained.losses, key=lambda result: result.loss).group == "pitch"
    assert max(explained.losses, key=lambda result: result.alone).group == "pitch"


def test_shuffled_labels_give_no_significant_result(pitch_rows, tmp_path):
    labels = np.random.default_rng(0).permutation([row["emotion"] for row in pitch_rows])
    shuffled = [row | {"emotion": label} for row, label in zip(pitch_rows, labels, strict=True)]
    explanation = emovote.explain(evaluate_and_reload(shuffled, tmp_path), jobs=1)
    assert not any(result.clear for result in (*explanation.differences, *explanation.losses))
    assert explanation.sentences == [f"{ODD_LABEL}: no clear difference", "low: no clear difference"]
    assert explanation.use_sentences == ["prosody-ridge: no clear loss without any one group"]


def test_loudness_is_described_although_the_recipe_normalises_it(tmp_path):
    run = evaluate_and_reload(write_corpus(tmp_path, {"Neutral": (1, 1), "anger": (1, 2)}), tmp_path)
    explanation = emovote.explain(run, jobs=1)
    assert explanation.sentences == ["anger: louder"]
    assert explanation.differences_by_name["anger"]["intensity_maximum"].difference == pytest.approx(6, abs=0.4)
    assert not any(result.clear for result in explanation.losses)
    assert any("not loudness" in note for note in explanation.use_notes)


def test_loudness_is_not_described_for_a_normalised_corpus(tmp_path):
    """A click sets the peak of every recording, so under equal peaks one class only appears quieter."""

    def add_click(samples):
        samples[RATE // 4] = 0.8
        return samples

    run = evaluate_and_reload(write_corpus(tmp_path, {"neutral": (1, 1), "anger": (1, 0.5)}, add_click), tmp_path)
    explanation = emovote.explain(run, jobs=1)
    assert explanation.differences_by_name["anger"]["intensity_median"].clear
    assert explanation.one_level
    assert "quieter" not in explanation.sentences[0]
    assert "Loudness is therefore not described" in explanation.notes[0]


def test_with_all_groups_a_recognizer_scores_as_in_the_run_and_the_others_are_named(explained, pitch_run):
    assert [(result.recognizer, result.group) for result in explained.losses] == list(
        product(["prosody-ridge"], FEATURE_GROUPS)
    )
    assert explained.losses[0].score == pytest.approx(pitch_run.metrics["systems"]["prosody-ridge"]["uar"])
    assert "Not tested: contours-ridge." in explained.use_notes[-1]


def test_ratings_are_explained_over_repeats(pitch_rows, tmp_path):
    rows = [row | {"valence": index % 5 or ""} for index, row in enumerate(pitch_rows)]
    run = evaluate_and_reload(rows, tmp_path, target="arousal,valence", repeats=2)
    explanation = emovote.explain(run.path, jobs=1)
    assert explanation.sentences == ["high arousal: higher", "high valence: no clear difference"]
    scores = [repeat.task.score(repeat.y_true, repeat.get_outputs("prosody-ridge")) for repeat in run.repeats]
    assert explanation.losses[0].score == pytest.approx(np.mean(scores), abs=0.005)


def test_without_speakers_a_note_states_the_independence_assumption(pitch_rows, tmp_path):
    rows = [{"file": row["file"], "emotion": row["emotion"]} for row in pitch_rows if row["emotion"] != "neutral"]
    explanation = emovote.explain(evaluate_and_reload(rows, tmp_path, split="random"), jobs=1)
    assert (explanation.units, explanation.against) == ("utterances", "the rest")
    assert explanation.sentences == [f"{ODD_LABEL}: higher", "low: lower"]
    assert "independent" in explanation.notes[0]


def test_a_skipped_ablation_has_a_note_with_the_reason(pitch_run):
    recognizers = {"contours-ridge": pitch_run.recipe["recognizers"]["contours-ridge"]}
    saved_model = replace(pitch_run, folds=[replace(fold, train=fold.train[:0]) for fold in pitch_run.folds])
    no_statistics = replace(pitch_run, recipe=pitch_run.recipe | {"recognizers": recognizers})
    for run, reason in ((saved_model, "scored a saved model"), (no_statistics, "takes the 85 statistics")):
        explanation = emovote.explain(run, jobs=1)
        assert (len(explanation.sentences), explanation.losses) == (2, [])
        assert reason in explanation.use_notes[0]


def test_moved_audio_is_an_error_that_names_the_remedy(pitch_run, pitch_rows, explained, tmp_path):
    audio = pitch_rows[0]["file"].parent.parent
    moved_utterances = [
        replace(utterance, file=utterance.file.replace(str(audio), str(tmp_path / "gone")))
        for utterance in pitch_run.utterances
    ]
    run = replace(pitch_run, utterances=moved_utterances)
    with pytest.raises(EmovoteError, match=r"96 of its 96 files are missing, such as .*0\.wav.* `audio` .*gone'"):
        emovote.explain(run, jobs=1)
    moved = shutil.copytree(audio, tmp_path / "moved")
    assert emovote.explain(run, audio=moved, jobs=1).as_dict() == explained.as_dict()
    (moved / "s1" / "12.wav").write_text("no audio")
    with pytest.raises(EmovoteError, match=r"12\.wav: it has changed since the run"):
        emovote.explain(run, audio=moved, jobs=1)


def test_a_run_of_the_first_release_is_explained(table):
    explanation = emovote.explain(ROOT / "tests" / "fixtures" / "run-format-1", audio=table.parent, jobs=1)
    loudness = {
        name: by_statistic["intensity_maximum"].difference
        for name, by_statistic in explanation.differences_by_name.items()
    }
    assert loudness["sadness"] < 0 < loudness["happiness"]
    assert len(explanation.losses) == len(FEATURE_GROUPS)


def test_the_output_directory_holds_tables_text_and_figures(explained):
    rows = read_csv(explained.path / "differences.csv")
    assert [float(row["difference"]) for row in rows] == explained.to_frame("differences")["difference"].tolist()
    assert f"  {ODD_LABEL}: higher\n" in (explained.path / "explanation.txt").read_text("utf-8")
    figures = {file.name for file in (explained.path / "figures").iterdir()}
    assert figures == set(map(".".join, product(("traits", "differences", "losses"), ("png", "svg", "pdf"))))
    assert len(repr(explained)) < 200
    assert "<b>$" not in explained._repr_html_()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles(explained, tmp_path):
    tables = [file.read_text("utf-8") for file in (explained.path / "tables").glob("*.tex")]
    assert len(tables) == 3
    document = "\n".join([r"\documentclass{article}\begin{document}", *tables, r"\end{document}"])
    (tmp_path / "paper.tex").write_text(document, "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)


def test_the_command_prints_both_sections_and_strict_json(pitch_run, explained, capsys):
    app(["explain", str(pitch_run.path), "--jobs", "1"], standalone_mode=False)
    assert re.search(r"^DESCRIPTION.*low: lower.*^USE.*prosody-ridge", capsys.readouterr().out, re.S | re.M)
    app(["explain", str(pitch_run.path), "--jobs", "1", "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail) == explained.as_dict()


def test_an_explanation_does_not_replace_its_run(pitch_run):
    with pytest.raises(EmovoteError, match="also an input"):
        emovote.explain(pitch_run.path, pitch_run.path, overwrite=True)


def estimate_differences(statistics, labels, speakers, classes=("neutral", "anger")):
    units = ResamplingGroups("speakers", speakers)
    return estimate_contrasts(
        statistics, CONTRAST_BUILDERS["classes"](list(classes), labels, units.speaker_indices), units
    )


def test_a_balanced_corpus_matches_the_weighted_bonferroni_paired_t_test():
    rng = np.random.default_rng(0)
    speakers, labels = np.repeat(np.arange(9), 6), np.tile([0, 1], 27)
    statistics = rng.normal(100, size=(54, len(FEATURE_NAMES))) + labels[:, None] + 50 * speakers[:, None]
    by_statistic = {result.statistic: result for result in estimate_differences(statistics, labels, speakers)}
    for statistic, alpha_fraction in (("pitch_median", 0.5 / 8), ("f4_range", 0.5 / 77)):
        means = statistics[:, FEATURE_NAMES.index(statistic)].reshape(9, 3, 2).mean(1)
        paired, actual = stats.ttest_rel(means[:, 1], means[:, 0]), by_statistic[statistic]
        assert actual.p == pytest.approx(min(paired.pvalue / alpha_fraction, 1))
        assert (actual.low, actual.high) == pytest.approx(paired.confidence_interval(1 - 0.05 * alpha_fraction))


def test_classes_absent_from_the_corpus_have_no_contrast():
    contrasts = CONTRAST_BUILDERS["classes"](["anger", "neutral", "sadness"], np.array([0, 2]), np.zeros(2, int))
    assert [(contrast.name, contrast.against) for contrast in contrasts] == [
        ("anger", "the rest"),
        ("sadness", "the rest"),
    ]
    with pytest.raises(EmovoteError, match="all of the class neutral"):
        CONTRAST_BUILDERS["classes"](["anger", "neutral"], np.array([1, 1]), np.zeros(2, int))


def test_what_differs_only_between_speakers_is_not_described():
    rng = np.random.default_rng(0)
    speakers = np.repeat(np.arange(20), 20)
    statistics = rng.normal(100, size=(400, len(FEATURE_NAMES))) + speakers[:, None]
    labels_correlated_with_speaker = (rng.random(400) < (speakers + 2) / 24).astype(int)
    assert not any(
        result.clear for result in estimate_differences(statistics, labels_correlated_with_speaker, speakers)
    )
    one_class_each = estimate_differences(statistics, speakers // 10, speakers)
    assert {(result.count, result.clear) for result in one_class_each} == {(0, False)}


def test_a_difference_caused_by_pitch_is_not_significant_at_equal_pitch():
    rng = np.random.default_rng(0)
    speakers, labels = np.repeat(np.arange(20), 20), np.tile([0, 1], 200)
    columns = dict(zip(FEATURE_NAMES, rng.normal(100, size=(len(FEATURE_NAMES), 400)), strict=True))
    columns["pitch_median"] += 2 * labels
    columns["hnr_mean"] += 2 * columns["pitch_median"]
    columns["f1_median"] += 2 * labels
    differences = estimate_differences(np.column_stack(list(columns.values())), labels, speakers)
    assert {result.statistic for result in differences if result.clear} == {"pitch_median", "hnr_mean", "f1_median"}
    assert {result.statistic for result in differences if result.beyond_pitch} == {"f1_median"}


def test_the_family_wise_error_rate_holds_for_heterogeneous_unbalanced_speakers():
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(100):
        speakers = np.repeat(np.arange(10), rng.integers(6, 40, 10))
        labels = rng.integers(3, size=len(speakers))
        speaker_effects = rng.normal(100, size=(10, 3, len(FEATURE_NAMES)))[speakers, labels]
        statistics = speaker_effects + rng.exponential(size=speaker_effects.shape)
        statistics[rng.random(statistics.shape) < 0.05] = np.nan
        false_positive_count += any(
            result.clear for result in estimate_differences(statistics, labels, speakers, ("neutral", "a", "b"))
        )
    assert false_positive_count <= 5


def test_the_manual_defines_every_statistic_with_its_unit_under_its_group():
    documented = []
    for section in (ROOT / "docs" / "reference" / "prosody.md").read_text("utf-8").split("\n## ")[1:]:
        group = section.partition("\n")[0].lower()
        documented += [
            (name, unit, group) for name, unit in re.findall(r"^\| `(\w+)` \| (\S+) \| .+\. \|$", section, re.M)
        ]
    assert documented == [(name, get_unit(name), get_feature_group(name)) for name in FEATURE_NAMES]
    assert len(documented) == 85
