"""emovote's own outputs in a corpus directory never become labels by accident. All audio is synthetic."""

import shutil
from pathlib import Path

import parselmouth
import pytest
from parselmouth.praat import call
from support.corpus import load_corpus, write_json_lines, write_recording, write_text

import emovote
from emovote import EmovoteError
from emovote.audio.segmentation.turns import SpeakerChannel
from emovote.core.storage.prediction_files import PREDICTION_MARKER
from emovote.corpus.inputs import assign_speaker_tracks, list_utterances
from emovote.inference.timelines import Tier, Timeline
from emovote.report.timeline.annotations import write_textgrid

# The directory labels differ from the predictions, so the source of each label is observable.
STEMS_BY_DIRECTORY = {"bored": ["male1_anger_0", "male1_anger_1"], "calm": ["female1_neutral_0"]}
DIRECTORY_LABELS, PREDICTED_LABELS = ["bored", "bored", "calm"], ["anger", "anger", "neutral"]
OUTPUT_KINDS = [("textgrid", ".TextGrid"), ("audacity", ".txt")]


def load_labels(source, **options):
    return [utterance.label for utterance in load_corpus(source, **options).utterances]


def write_grid(path, intervals):
    grid = parselmouth.TextGrid(0, 6, ["emotion"])
    for start, end, label in intervals:
        for time in (start, end):
            call(grid, "Insert boundary", 1, time)
        call(grid, "Set interval text", 1, call(grid, "Get interval at time", 1, (start + end) / 2), label)
    grid.save(str(path))


def write_labels(path, intervals):
    write_text(path, "".join(f"{start:.3f}\t{end:.3f}\t{label}\n" for start, end, label in intervals))


WRITERS = [(write_grid, ".TextGrid"), (write_labels, ".txt")]


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture
def corpus(table, tmp_path):
    for directory_name, stems in STEMS_BY_DIRECTORY.items():
        (tmp_path / "corpus" / directory_name).mkdir(parents=True)
        for stem in stems:
            shutil.copy(table.parent / f"{stem}.wav", tmp_path / "corpus" / directory_name)
    return tmp_path / "corpus"


@pytest.mark.parametrize(("option", "suffix"), OUTPUT_KINDS)
def test_marked_files_are_labels_only_if_selected(model, corpus, option, suffix):
    emovote.predict(corpus, model=model, **{option: corpus})
    assert load_labels(corpus) == DIRECTORY_LABELS
    assert any("Skipped 3 files with emovote's own predictions" in note for note in load_corpus(corpus).notes)
    assert load_labels(corpus, table=f"*{suffix}") == PREDICTED_LABELS
    assert load_labels(corpus / "calm" / f"female1_neutral_0{suffix}") == ["neutral"]
    with pytest.raises(EmovoteError, match=r"give no labels.*emovote's own predictions"):
        load_corpus(corpus / "bored")


def test_the_marker_survives_praat_and_tier_prefers_unmarked_grids(model, corpus):
    emovote.predict(corpus, model=model, textgrid=corpus)
    grid_paths = sorted(corpus.rglob("*.TextGrid"))
    for path, command in zip(grid_paths, ("text", "short text", "binary"), strict=True):
        call(parselmouth.read(str(path)), f"Save as {command} file", str(path))
    assert load_labels(corpus) == DIRECTORY_LABELS
    assert load_labels(corpus, tier="emotion") == PREDICTED_LABELS
    reviewed_grid = parselmouth.read(str(grid_paths[2]))
    call(reviewed_grid, "Remove tier", 2)
    reviewed_grid.save(str(grid_paths[2]))
    assert load_labels(corpus, tier="emotion") == ["neutral"]


def test_the_audacity_marker_is_a_point_label(model, speech, tmp_path):
    emovote.predict(speech, model=model, audacity=tmp_path / "labels.txt")
    *_, (start, end, text) = (line.split("\t") for line in (tmp_path / "labels.txt").read_text().splitlines())
    assert (float(start), text) == (float(end), PREDICTION_MARKER)


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "calm/female1_neutral_0.csv"])
def test_rows_of_predict_are_not_labels(model, corpus, name):
    inputs = corpus / "calm" if "/" in name else corpus
    emovote.predict(inputs, corpus / name, model=model, timeline=True, summary=corpus / "summary.csv")
    assert load_labels(corpus) == DIRECTORY_LABELS


def test_a_directory_of_turns_ignores_predictions(model, corpus):
    directory = corpus / "calm"
    write_text(directory / "female1_neutral_0.csv", "start,end,speaker\n0,1,Ann\n")
    turns = [(0, 1, "Bob")]
    outputs = {"out": directory / "rows.csv", "summary": directory / "summary.jsonl", "textgrid": directory}
    emovote.predict(directory, model=model, turns=turns, **outputs)
    (conversation,) = assign_speaker_tracks(list_utterances(directory), turns=directory)
    assert [turn.voice.speaker for turn in conversation.turns] == ["Ann"]


@pytest.mark.parametrize(("write_annotation", "suffix"), WRITERS)
def test_class_directories_and_annotations_must_agree(tmp_path, write_annotation, suffix):
    for name, label in (("Angry/a", "anger"), ("sad/b", "sadness")):
        write_recording(tmp_path / f"{name}.wav")
        write_annotation(tmp_path / f"{name}{suffix}", [(0.5, 1.5, label)])
    assert load_labels(tmp_path) == ["anger", "sadness"]
    write_annotation(tmp_path / f"sad/b{suffix}", [(0.5, 1.5, "fear")])
    with pytest.raises(EmovoteError, match=rf"disagree for 1 recording: .*b{suffix}, .*'fear'.* is in 'sad'"):
        load_corpus(tmp_path)
    assert load_labels(tmp_path, exclude=f"*{suffix}") == ["Angry", "sad"]
    assert load_labels(tmp_path, table=f"*{suffix}") == ["anger", "fear"]
    for directory_name, speaker in (("Angry", "ann"), ("sad", "bob")):
        (tmp_path / directory_name).rename(tmp_path / speaker)
    assert load_labels(tmp_path) == ["anger", "fear"]


@pytest.mark.parametrize(("write_annotation", "suffix"), WRITERS)
def test_unmarked_predictions_of_earlier_releases_are_recognized(corpus, write_annotation, suffix):
    for name in ("male1_anger_0", "male1_anger_1"):
        write_annotation(corpus / "bored" / f"{name}{suffix}", [(0.64, 1.216, "bored"), (1.344, 1.5, "bored")])
    assert load_labels(corpus) == DIRECTORY_LABELS
    with pytest.raises(EmovoteError, match=r"look like predictions of emovote 0\.3\.0"):
        load_corpus(corpus / "bored")
    assert load_labels(corpus / "bored", table=f"*{suffix}") == ["bored"] * 4


def test_unmarked_whole_recording_intervals_are_recognized_by_their_rounding(tmp_path):
    def write_corpus(decimal_count):
        for name, end in (("a", 1.736125), ("b", 2.064438)):
            write_recording(tmp_path / f"{name}.wav")
            write_text(tmp_path / f"{name}.txt", f"0.000\t{end:.{decimal_count}f}\tanger\n")
        return tmp_path

    assert load_labels(write_corpus(6)) == ["anger", "anger"]
    with pytest.raises(EmovoteError, match="look like predictions"):
        load_corpus(write_corpus(3))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_a_textgrid_raises_os_error():
    timeline = Timeline("call.wav", 1.0, [Tier("", SpeakerChannel(), [], [])])
    with pytest.raises(OSError, match="disk space"):
        write_textgrid(Path("/dev/full"), timeline, None)


def test_lhotse_resampling_keeps_the_times(tmp_path):
    source = {"type": "file", "channels": [0], "source": str(write_recording(tmp_path / "talk.wav"))}
    supervision = {"id": "a", "start": 0.5, "duration": 1, "channel": 0, "custom": {"emotion": "joy"}}
    cut = {"type": "MonoCut", "start": 1, "duration": 3, "channel": 0, "supervisions": [supervision]}

    def load_cut(transform_name):
        description = {"id": "talk", "sources": [source], "transforms": [{"name": transform_name, "kwargs": {}}]}
        return load_corpus(write_json_lines(tmp_path / "cuts.jsonl", [cut | {"recording": description}]))

    assert [(utterance.start, utterance.end) for utterance in load_cut("Resample").utterances] == [(1.5, 2.5)]
    with pytest.raises(EmovoteError, match="the transform Speed"):
        load_cut("Speed")
