"""Calls of synthetic speech, predicted by channel and by speaker turns."""

import io
import json
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RATE, read_csv, resample_to, write_table, write_wav

import emovote
from emovote import EmovoteError
from emovote.audio import Clip, decoding, load_audio
from emovote.audio.segmentation.conversation import ConversationReader
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.audio.segmentation.segments import RecordingInfo
from emovote.audio.segmentation.turns import SpeakerChannel, TimeRangeSet, Turn
from emovote.cli.commands import app
from emovote.corpus.formats.textgrid import read_named_tiers
from emovote.corpus.loading import load_corpora
from emovote.corpus.records import DEFAULT_CORPUS_OPTIONS
from emovote.pipeline.extraction import wrap_results

CHANNEL_INDICES = {"Ann": 0, "Bob": 1}
# Each begins when the one before ends, so that only the channels or the turns can separate them.
SENTENCES = [
    ("Ann", "female1_neutral_0"),
    ("Bob", "male1_anger_0"),
    ("Ann", "female1_sadness_1"),
    ("Bob", "male1_neutral_2"),
]
LABELS = [name.split("_")[1] for _, name in SENTENCES]


@dataclass(frozen=True)
class Call:
    channels: np.ndarray
    turns: list

    @property
    def stereo(self):
        return self.channels, RATE

    @property
    def mono(self):
        return self.channels.sum(1), RATE

    def format_rttm(self, name, by_channel=False):
        template = "SPEAKER {} {} {:.3f} {:.3f} <NA> <NA> {} <NA> <NA>\n"
        return "".join(
            template.format(name, 1 + by_channel * CHANNEL_INDICES[speaker], start, end - start, speaker)
            for start, end, speaker in self.turns
        )


def join_call(table, gap=0.0):
    channels, turns, time = np.zeros((12 * RATE, 2), np.float32), [], 0.5
    for speaker, name in SENTENCES:
        samples = load_audio(table.parent / f"{name}.wav") / 2
        channels[round(time * RATE) :][: len(samples), CHANNEL_INDICES[speaker]] = samples
        turns.append((time, round(time + len(samples) / RATE, 3), speaker))
        time = round(turns[-1][1] + gap, 3)
    return Call(channels, turns)


@pytest.fixture(scope="module")
def call(table):
    return join_call(table)


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture
def directory(call, tmp_path):
    """Two calls, one of them in a subdirectory, and the turns of both."""
    for name in ("one.wav", "later/two.wav"):
        write_wav(tmp_path / "calls" / name, call.mono[0])
    (tmp_path / "turns.rttm").write_text(call.format_rttm("one") + call.format_rttm("two"))
    return tmp_path / "calls"


@pytest.mark.parametrize("timeline", [False, True])
def test_all_channels_in_one_pass_get_the_predictions_of_each_alone(model, call, tmp_path, monkeypatch, timeline):
    path = write_wav(tmp_path / "call.wav", resample_to(call.channels, 44100), 44100)
    options = {"timeline": timeline, "prior": "neutral=0.6"}  # this prior enables the speaker baseline
    separate = [row for channel in (1, 2) for row in model.predict(path, channel=channel, **options)]
    readers, reader = [], decoding.FileReader
    monkeypatch.setattr(decoding, "FileReader", lambda *arguments: readers.append(1) or reader(*arguments))
    combined = model.predict(path, channel="all", **options)
    assert len(readers) == 1
    assert len(combined) == (4 if timeline else 2)
    for row, expected in zip(combined, sorted(separate, key=lambda row: row.start), strict=True):
        assert (row.channel, row.times, row.overlap) == (expected.channel, expected.times, 0)
        assert row.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


def test_no_segment_extends_into_the_next_speakers_turn(model, call):
    assert len(model.predict(call.mono, timeline=True)) < 4
    segments = model.predict(call.mono, timeline=True, turns=call.turns)
    assert [segment.label for segment in segments] == LABELS
    for segment, (start, end, speaker) in zip(segments, call.turns, strict=True):
        assert start <= segment.start < segment.end <= end
        assert (segment.speaker, segment.overlap) == (speaker, 0)
    assert [row.speaker for row in model.predict(call.mono, turns=call.turns)] == ["Ann", "Bob"]


def test_overlap_is_reported_and_excluded_from_moments(model, table):
    call = join_call(table, gap=-0.3)
    rows = model.predict(call.mono, timeline=True, turns=call.turns)
    for row in rows:
        others = [(start, end) for start, end, speaker in call.turns if speaker != row.speaker]
        seconds = sum(max(min(end, row.end) - max(start, row.start), 0) for start, end in others)
        assert row.overlap == pytest.approx(seconds / row.seconds, abs=0.002)
        assert row.overlap > 0
    interjection = (call.turns[1][0] + 0.4, call.turns[1][0] + 1.0, "Cy")
    (row,) = [row for row in model.summary(call.mono, turns=[call.turns[1], interjection]) if row["speaker"] == "Cy"]
    assert row["overlap_seconds"] == row["talk_seconds"] > 0.4
    assert row["moments"] == ""


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 1300), st.integers(1, 400), st.sampled_from("ABC")), min_size=1, max_size=6))
def test_a_segment_stays_within_its_speakers_turns(call, turn_specs):
    turns = tuple(
        Turn(start / 100, (start + length) / 100, SpeakerChannel(None, name)) for start, length, name in turn_specs
    )
    last_ends = {}
    for segment in ConversationReader(Clip(call.mono), Segmentation(pause=0.05), turns=turns):
        info, samples = segment.info, segment.samples
        speaker_coverage = TimeRangeSet(
            (turn.start - 0.025, turn.end + 0.025) for turn in turns if turn.voice == info.voice
        )
        assert speaker_coverage.measure_overlap(info.start, info.end) == pytest.approx(info.seconds)
        assert info.start >= last_ends.get(info.voice, 0) - 1e-9
        assert len(samples) >= min(0.75, info.seconds / 2) * RATE - 10
        last_ends[info.voice] = info.end


def test_two_channels_at_once_are_marked(model, table):
    rows = model.predict(join_call(table, gap=-0.9).stereo, timeline=True, channel="all")
    assert {row.channel for row in rows} == {1, 2}
    assert all(row.overlap > 0.1 and not row.mixed for row in rows)


def test_an_echo_is_not_the_other_party(model, call):
    echo = np.roll(call.channels[:, ::-1], RATE // 10, 0) / 15
    rows = model.predict((call.channels + echo, RATE), timeline=True, channel="all")
    assert [(row.channel, row.label) for row in rows] == list(zip((1, 2, 1, 2), LABELS, strict=True))
    np.testing.assert_allclose([row.times for row in rows], [turn[:2] for turn in call.turns], atol=0.35)


def test_turns_find_their_channels(model, call, tmp_path):
    path, expected = write_wav(tmp_path / "call.wav", call.channels), [("Ann", 1), ("Bob", 2)] * 2
    (tmp_path / "sides.rttm").write_text(call.format_rttm("call", by_channel=True))
    for options in ({"turns": tmp_path / "sides.rttm"}, {"turns": call.turns, "channel": "all"}):
        assert [(row.speaker, row.channel) for row in model.predict(path, timeline=True, **options)] == expected
    assert [row.speaker for row in model.predict(path, turns=tmp_path / "sides.rttm", channel=2)] == ["Bob"]
    write_wav(path, call.mono[0])
    assert [row.label for row in model.predict(path, timeline=True, turns=tmp_path / "sides.rttm")] == LABELS


def test_turns_keep_the_files_times_in_a_time_range_of_it(model, call, tmp_path):
    path = write_wav(tmp_path / "call.wav", call.mono[0])
    table = write_table(tmp_path / "t.csv", [{"file": path, "start": call.turns[2][0], "end": 11}])
    rows = model.predict(table, timeline=True, turns=call.turns)
    assert [row.label for row in rows] == LABELS[2:]
    np.testing.assert_allclose([row.times for row in rows], [turn[:2] for turn in call.turns[2:]], atol=0.35)


def test_tracks_without_speech_are_reported(model, call, directory, tmp_path, caplog):
    one_sided = call.channels * [1, 0], RATE
    assert [row.refusal and row.refusal.kind for row in model.predict(one_sided, channel="all")] == [None, "no speech"]
    turns = [call.turns[0], (11, 12, "Cy"), (12.5, 13, "Cy")]
    assert [(row["speaker"], row["talk_seconds"] > 0) for row in model.summary(call.mono, turns=turns)] == [
        ("Ann", True),
        ("Cy", False),
    ]
    assert "ends at 12.0 s, before 1 of its 3 turns begin" in caplog.text
    assert "same voices" not in caplog.text
    model.predict((np.c_[call.mono[0], 0.8 * call.mono[0]], RATE), channel="all")
    assert "its channels seem to hold the same voices" in caplog.text
    (tmp_path / "turns.rttm").write_text(call.format_rttm("one"))
    assert model.predict(directory, turns=tmp_path / "turns.rttm")[0].refusal.kind == "no turns"
    with pytest.raises(EmovoteError, match="a number from 1, or 'all'"):
        model.predict(call.stereo, channel="left")


def test_bytes_and_open_files_are_conversations_too(model_file, call, tmp_path):
    model = emovote.load(model_file.read_bytes(), jobs=1)
    with pytest.raises(EmovoteError, match=r"^model: this is not an emovote model"):
        emovote.load(io.BytesIO(b"junk"))
    content = write_wav(tmp_path / "call.wav", call.channels).read_bytes()
    rows = model.summary([content, io.BytesIO(content)], channel="all")
    assert [(row["file"], row["channel"]) for row in rows] == [("bytes", 1), ("bytes", 2)] * 2


def test_a_directory_gets_rows_a_summary_and_a_tier_per_speaker(model_file, call, directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = "--out calls/rows.csv --summary calls/summary.csv --textgrid grids --audacity grids"
    arguments = [
        "predict",
        "calls",
        "--model",
        str(model_file),
        "--turns",
        "turns.rttm",
        "--jobs",
        "1",
        *outputs.split(),
    ]
    assert app(arguments, standalone_mode=False) == 0
    rows, summary = read_csv(directory / "rows.csv")[:4], read_csv(directory / "summary.csv")
    assert list(rows[0])[-4:] == ["error", "lost_seconds", "speaker", "overlap"]
    times = [(float(row["start"]), float(row["end"])) for row in rows]
    lengths = [end - start for start, end in times]
    assert [row["speaker"] for row in summary] == ["Ann", "Bob"] * 2
    bob = summary[1]
    assert float(bob["talk_seconds"]) == pytest.approx(lengths[1] + lengths[3])
    assert float(bob["share_anger"]) == pytest.approx(lengths[1] / (lengths[1] + lengths[3]), abs=1e-4)
    assert (bob["peak_anger_start"], bob["peak_anger_end"]) == (rows[1]["start"], rows[1]["end"])
    assert (bob["share_sadness"], bob["peak_sadness_start"]) == ("0.0", "")

    tiers = dict(read_named_tiers(tmp_path / "grids" / "later" / "two.TextGrid"))
    assert list(tiers) == ["Ann", "Bob"]
    assert [tuple(interval) for interval in tiers["Bob"] if interval.text] == [
        (*times[1], "anger"),
        (*times[3], "neutral"),
    ]
    assert tiers["Bob"][-1].end == 12
    assert (tmp_path / "grids" / "one.txt").read_text().splitlines()[1].endswith("\tBob: anger")
    with pytest.raises(EmovoteError, match="overwrite"):
        app(arguments, standalone_mode=False)
    (corpus,) = load_corpora([directory], DEFAULT_CORPUS_OPTIONS, tmp_path, labelled=False)
    assert "table" not in corpus.description


def test_timeline_files_replace_neither_the_turns_nor_each_other(model, call, directory, tmp_path):
    with pytest.raises(EmovoteError, match="Name a directory"):
        emovote.predict(directory, model=model, textgrid=tmp_path / "a.TextGrid")
    (directory / "one.txt").write_text("0.5\t2.0\tAnn\n")
    with pytest.raises(EmovoteError, match="also an input"):
        emovote.predict(directory, model=model, turns=directory, audacity=directory, overwrite=True)
    shutil.copy(directory / "one.wav", directory / "one.flac")
    emovote.predict(sorted(directory.glob("one.*[vc]")), model=model, audacity=tmp_path / "labels")
    assert sorted(path.name for path in (tmp_path / "labels").glob("[!.]*")) == ["one.flac.txt", "one.wav.txt"]


def test_ten_confident_seconds_rank_above_a_word_and_an_uncertain_minute(model, call, monkeypatch):
    (example,) = model.predict(call.mono)

    def create_segment(start, end, label, probability):
        return replace(example, start=start, end=end, label=label, probabilities={label: probability})

    segments = [
        *(create_segment(start, start + 9, "anger", 0.45) for start in range(0, 60, 10)),
        create_segment(100, 100.5, "anger", 0.99),
        create_segment(200, 900, "neutral", 0.99),
        create_segment(1000, 1004, "anger", 0.95),
        create_segment(1005, 1011, "anger", 0.8),
    ]
    monkeypatch.setattr(
        model, "predict_recordings", lambda utterances, options: [wrap_results(*utterances, segments, RecordingInfo())]
    )
    (row,) = model.summary(call.mono)
    assert (row["peak_anger_start"], row["peak_anger_end"], row["peak_anger_p"]) == (1000, 1011, 0.86)
    assert row["moments"] == "1000.0-1011.0 s anger 86%; 0.0-59.0 s anger 45%; 100.0-100.5 s anger 99%"


def test_regression_values_have_intervals_in_every_output(ratings_model_file, call, tmp_path):
    model = emovote.load(ratings_model_file, jobs=1)
    files = {"summary": "s.jsonl", "report": "r.html", "audacity": "a.txt", "plot": "p.svg"}
    paths = {option: tmp_path / name for option, name in files.items()}
    emovote.predict(call.stereo, tmp_path / "rows.jsonl", model=model, channel="all", votes=True, **paths)
    rows, summary = (
        [*map(json.loads, (tmp_path / name).read_text().splitlines())] for name in ("rows.jsonl", "s.jsonl")
    )
    assert list(rows[0])[:7] == ["file", "start", "end", "arousal", "arousal_low", "arousal_high", "valence"]
    assert rows[1]["arousal"] > rows[0]["arousal"] > rows[2]["arousal"]  # anger, neutral, sadness
    for row in (*rows, *summary):
        limits_by_target = model.fitted.primary_ensemble.fusion.limits_.T
        for name, margin, limits in zip(
            ("arousal", "valence"), model.fitted.interval_half_widths, limits_by_target, strict=True
        ):
            expected = np.clip([row[name] - margin, row[name] + margin], *limits)
            assert [row[f"{name}_low"], row[f"{name}_high"]] == pytest.approx(expected)
    assert f"{model.voters[0]}_valence" in rows[0]
    assert summary[1]["highest_arousal_start"] == rows[1]["start"]
    assert summary[1]["arousal"] == pytest.approx(model.predict(call.stereo, channel=2)[0].values["arousal"], abs=0.01)
    text = paths["audacity"].read_text().splitlines()[1].split("\t")[2].removeprefix("channel 2: ")
    value, low, _, high = text.split(",")[0].replace("(", "").replace(")", "").split()[1:]
    assert [float(value), float(low), float(high)] == pytest.approx(list(rows[1].values())[3:6], abs=0.05)
    assert text in paths["report"].read_text()
    assert "90% prediction interval" in paths["plot"].read_text()


@pytest.mark.parametrize("option", [{"prior": "equal"}, {"classes": "a,b"}, {"min_confidence": 0.5}])
def test_classification_options_are_rejected_for_regression(ratings_model_file, speech, option):
    with pytest.raises(EmovoteError, match=r"is for classes, and cannot be used for numbers \(arousal, valence\)"):
        emovote.predict(speech, model=ratings_model_file, **option)


def test_a_saved_regression_model_is_scored_as_it_predicts(ratings_model_file, rated_table):
    model = emovote.load(ratings_model_file, jobs=1)
    run = emovote.evaluate(rated_table, model=model, jobs=1)
    predicted = [list(row.values.values()) for row in model.predict(run.test_utterances[:3])]
    np.testing.assert_allclose(run.get_outputs(run.fusions[0])[:3], predicted, atol=1e-3)
    assert "arousal, valence; cross-validated CCC 0." in repr(model)
    assert "margin" in model._repr_html_()
