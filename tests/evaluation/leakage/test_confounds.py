"""A factor other than emotion that predicts the label either stops training or is reported with the score."""

import json
import re

import av
import numpy as np
import pytest
from support import RATE, resample_to, run_command, write_table, write_wav

import emovote
from emovote import EmovoteError
from emovote.api.arguments import read_corpora
from emovote.audio import load_audio
from emovote.evaluation.leakage.confounds import _cross_validate_lookup, _test_factor

QUICK = {"config": "quick", "folds": 2, "jobs": 1}


def encode_audio(path, samples, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


WRITERS = {
    "8 kHz": lambda stem, samples: write_wav(stem.with_suffix(".wav"), resample_to(samples, 8000), 8000),
    "11 kHz": lambda stem, samples: write_wav(stem.with_suffix(".wav"), resample_to(samples, 11025), 11025),
    "48 kHz": lambda stem, samples: write_wav(stem.with_suffix(".wav"), resample_to(samples, 48000), 48000),
    "mu-law": lambda stem, samples: encode_audio(stem.with_suffix(".wav"), samples, "pcm_mulaw"),
    "flac": lambda stem, samples: encode_audio(stem.with_suffix(".flac"), samples, "flac"),
}


def write_converted_table(audio_format, rows, directory, is_selected=lambda row: row["emotion"] == "anger"):
    """Write a table in which the selected rows' audio is stored in `audio_format`."""
    for index, row in enumerate(filter(is_selected, rows)):
        row["file"] = WRITERS[audio_format](directory / str(index), load_audio(row["file"]))
    return write_table(directory / "table.csv", rows)


def test_lookup_scores_match_a_hand_calculation():
    labels = np.arange(400) % 4
    lookup = _cross_validate_lookup(
        (labels == 0).astype(int), labels
    )  # one class is separable, and three are at chance
    assert lookup.uar == pytest.approx((1 + 3 / 3) / 4)
    assert lookup.separations[:2] == pytest.approx([1, 1 / 3])
    assert _cross_validate_lookup(np.arange(400), labels).uar == pytest.approx(1 / 4)


@pytest.mark.parametrize(("utterances", "speakers", "classes"), [(12, 2, 2), (40, 10, 2), (120, 10, 7), (600, 400, 4)])
def test_random_labels_have_a_low_false_positive_rate(utterances, speakers, classes):
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(100):
        names, labels = (rng.integers(count, size=utterances).astype(str).tolist() for count in (speakers, classes))
        false_positive_count += _test_factor("speaker", names, labels) is not None
    assert false_positive_count <= 3


@pytest.mark.parametrize(("marked", "others"), [(6, 6), (8, 20_000), (5000, 5000)])
def test_a_confounded_class_of_any_size_is_detected(marked, others):
    labels = ["rare"] * marked + ["common"] * others
    assert _test_factor("codec", ["mp3"] * marked + ["lossless"] * others, labels).uar == 1


@pytest.mark.parametrize(
    ("audio_format", "cause"), [("8 kHz", r'bandwidth.*segmenter\.band": 3\d00'), ("mu-law", "codec")]
)
def test_a_bandwidth_or_codec_confound_stops_training(audio_format, cause, rows, tmp_path):
    corpus = write_converted_table(audio_format, rows, tmp_path)
    for function in (emovote.evaluate, emovote.train):
        with pytest.raises(EmovoteError, match=cause) as error:
            function(corpus, **QUICK)
        assert "100% of 'anger'" in str(error.value)
    assert {finding.kind for finding in emovote.check(corpus, jobs=1).findings} == {"label follows format"}


@pytest.mark.parametrize("audio_format", ["8 kHz", "11 kHz"])
def test_the_suggested_band_limit_removes_the_confound(audio_format, shared, tmp_path):
    files = sorted((shared / "emodb" / "wav").glob("*.wav"))[::9]
    labels = np.random.default_rng(0).permutation(["anger", "other"] * (len(files) // 2))
    rows = [
        {"file": file, "speaker": file.name[:2], "emotion": label} for file, label in zip(files, labels, strict=True)
    ]
    corpus = write_converted_table(audio_format, rows, tmp_path)
    with pytest.raises(EmovoteError) as error:  # a limit at the narrower class's Nyquist frequency keeps its roll-off
        emovote.evaluate(corpus, overrides={"segmenter.band": {"8 kHz": 4000, "11 kHz": 5500}[audio_format]}, **QUICK)
    suggested_band_hz = int(re.search(r'segmenter\.band": (\d+)', str(error.value))[1])
    run = emovote.evaluate(corpus, overrides={"segmenter.band": suggested_band_hz}, **QUICK)
    assert run.metrics["uar"] < 0.65


@pytest.mark.parametrize("audio_format", ["48 kHz", "flac"])
def test_a_difference_that_decoding_removes_is_only_reported_by_check(audio_format, rows, tmp_path):
    corpus = write_converted_table(audio_format, rows, tmp_path)
    assert emovote.evaluate(corpus, **QUICK).metrics["confounds"] == []
    assert [finding.kind for finding in emovote.check(corpus, jobs=1).findings] == ["label follows format"]


def test_corpora_may_differ_in_format_and_in_their_classes(rows, tmp_path):
    first = [row for row in rows if row["fold"] == "1" and row["emotion"] != "anger"]
    second = [row for row in rows if row["fold"] == "2"]
    corpora = [
        write_table(tmp_path / "first.csv", first),
        write_converted_table("mu-law", second, tmp_path, lambda row: True),
    ]
    assert emovote.train(corpora, split="none", **QUICK).card["confounds"] == []
    mixed = [row | {"corpus": row["fold"]} for row in first + second]
    one_table = write_table(tmp_path / "mixed.csv", mixed)
    assert emovote.train(one_table, split="none", group="corpus", **QUICK).card["confounds"] == []
    write_table(corpora[1], [row for row in second if row["emotion"] == "anger"])
    (confound,) = emovote.train(corpora, split="none", **QUICK).card["confounds"]
    assert (confound["trait"], confound["label"]) == ("corpus", "anger")


@pytest.mark.parametrize("factor", ["speaker", "sentence"])
def test_every_output_reports_a_speaker_or_sentence_confound(factor, rows, tmp_path):
    for row in rows:
        row["sentence"] = row["file"][-5]
        row["emotion"] = "high" if row[factor].endswith(("1", "3")) else "low"
    corpus = write_table(tmp_path / "table.csv", rows)
    output = run_command("evaluate", corpus, "--config", "quick", "--jobs", 1, "--out", tmp_path / "run").stdout
    for text in (output, (tmp_path / "run" / "report.html").read_text("utf-8")):
        assert f"The {factor} alone reaches UAR 100.0, where chance is 50.0" in text
    confounds = json.loads((tmp_path / "run" / "metrics.json").read_text())["confounds"]
    assert [(confound["trait"], confound["uar"]) for confound in confounds] == [(factor, 1)]
    assert emovote.load_run(tmp_path / "run").metrics["confounds"] == confounds
    model = emovote.train(corpus, split="none", **QUICK)
    assert model.card["confounds"] == emovote.evaluate(corpus, model=model, jobs=1).metrics["confounds"] == confounds
    assert [finding.kind for finding in emovote.check(corpus, jobs=1).findings] == [f"label follows {factor}"]


def test_of_the_real_corpora_only_urdu_has_a_confound(shared, tmp_path):
    tables = [f"{name}/table.csv" for name in ("banglaser", "emotale", "emovo", "indowave", "urdu")]
    flagged = []
    for name in ("emodb/wav", "ravdess", *tables):
        utterances = read_corpora([shared / name], {}, tmp_path)[0].utterances
        labels = [utterance.label for utterance in utterances]
        factors = {
            "speaker": [utterance.speaker for utterance in utterances],
            "sentence": [utterance.columns.get("sentence", "") for utterance in utterances],
        }
        flagged += [(name, factor) for factor, values in factors.items() if _test_factor(factor, values, labels)]
    assert flagged == [("urdu/table.csv", "speaker")]
