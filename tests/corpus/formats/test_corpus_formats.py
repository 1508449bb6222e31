"""Manifests, embedded audio, annotations, DataFrames, and the input types of `predict`."""

import gzip
import io
import json
import logging
import subprocess
import sys

import numpy as np
import pandas
import parselmouth
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parselmouth.praat import call
from support.corpus import (
    create_empty_files,
    list_time_ranges,
    load_corpus,
    summarize_corpus,
    write_json_lines,
    write_recording,
    write_text,
)

from emovote import EmovoteError
from emovote.corpus.inputs import list_utterances
from emovote.corpus.records import CorpusOptions, Utterance

FRAME = pandas.DataFrame(
    {
        "file": ["talk.wav"] * 2,
        "start": [0.5, 2.0],
        "end": [1.5, 4.0],
        "speaker": ["03", "08"],
        "label": ["joy", "rage"],
    }
)
ROWS = FRAME.to_dict("records")
EXPECTED = [("talk.wav@0.5-1.5", "03", "joy"), ("talk.wav@2-4", "08", "rage")]


@pytest.fixture
def directory(tmp_path):
    return write_recording(tmp_path / "talk.wav", channels=2).parent


def build_nemo_entry(row):
    times = {"offset": row["start"], "duration": row["end"] - row["start"]}
    words = [{"word": "hi", "start": 0.0, "end": 0.2}]
    return {"audio_filepath": row["file"], **times, "label": row["label"], "speaker": row["speaker"], "words": words}


def build_speechbrain_entry(row):
    wav = {"file": "{data_root}/talk.wav", "start": int(row["start"] * 8000), "stop": int(row["end"] * 8000)}
    return {"wav": wav, "length": row["end"] - row["start"], "emo": row["label"], "spk_id": row["speaker"]}


def build_supervision(row, offset_seconds=0.0):
    times = {"start": row["start"] - offset_seconds, "duration": row["end"] - row["start"], "channel": [0, 1]}
    return {"id": "s", "recording_id": "r", **times, "speaker": row["speaker"], "custom": {"emotion": row["label"]}}


RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "talk.wav"}]}
CUT = {"id": "c", "start": 0.25, "duration": 5, "channel": [0, 1], "recording": RECORDING, "type": "MultiCut"}


def build_region(row, control, kind, label):
    return {
        "from_name": control,
        "type": kind,
        "value": {"start": row["start"], "end": row["end"], "channel": 0, kind: [label]},
    }


def build_label_studio_export():
    results = [build_region(row, "label", "labels", row["label"]) for row in ROWS]
    results += [build_region(row, "speaker", "choices", row["speaker"]) for row in ROWS]
    ignored_results = [build_region(ROWS[0], "label", "labels", "fear")]
    annotations = [{"result": results}, {"result": results}, {"result": ignored_results, "was_cancelled": True}]
    data = {"audio": "/data/upload/1/9f8e7d6c-talk.wav"}
    return [{"id": 1, "data": data, "annotations": annotations, "predictions": [{"result": ignored_results}]}]


def build_label_studio_regions():
    return [
        {"start": row["start"], "end": row["end"], "channel": 0, "labels": [row["label"]], "speaker": row["speaker"]}
        for row in ROWS
    ]


MANIFESTS = {
    "nemo": "\n".join(json.dumps(build_nemo_entry(row)) for row in ROWS),
    "speechbrain": json.dumps({f"u{index}": build_speechbrain_entry(row) for index, row in enumerate(ROWS)}, indent=2),
    "lhotse": json.dumps(CUT | {"supervisions": [build_supervision(row, 0.25) for row in ROWS]}),
    "label studio": json.dumps(build_label_studio_export()),
    "label studio, minimal": json.dumps([{"audio": "talk.wav", "id": 1, "label": build_label_studio_regions()}]),
    "wrapped": json.dumps({"version": 2, "items": ROWS}),
    **{orient: FRAME.to_json(orient=orient) for orient in ("records", "columns", "index", "split", "table")},
}


@pytest.mark.parametrize("manifest_format", MANIFESTS)
def test_manifest_is_equivalent_to_table(directory, manifest_format):
    manifest = write_text(directory / "manifest.json", MANIFESTS[manifest_format])
    assert summarize_corpus(load_corpus(manifest)) == summarize_corpus(load_corpus(directory)) == EXPECTED


def test_label_studio_csv_export(directory):
    frame = pandas.DataFrame({"audio": ["talk.wav"], "label": [json.dumps(build_label_studio_regions())]})
    frame.to_csv(directory / "export.csv", index=False)
    assert summarize_corpus(load_corpus(directory / "export.csv")) == EXPECTED


def test_tied_label_studio_annotations_are_excluded(tmp_path):
    def build_task(name, *labels):
        results = [[{"from_name": "emotion", "type": "choices", "value": {"choices": [label]}}] for label in labels]
        return {"data": {"audio": name}, "annotations": [{"result": result} for result in results]}

    tasks = [
        build_task("a.wav", "joy", "joy"),
        build_task("b.wav", "rage"),
        build_task("c.wav", "joy", "rage"),
        build_task("d.wav"),
    ]
    corpus = load_corpus(write_text(tmp_path / "export.json", json.dumps(tasks)))
    assert summarize_corpus(corpus) == [("a.wav", "", "joy"), ("b.wav", "", "rage")]
    assert [issue.kind for issue in corpus.excluded] == ["unlabelled", "tied votes"]


def test_lhotse_supervisions_resolve_recordings_and_channels(directory):
    write_json_lines(directory / "recordings.jsonl", [RECORDING])
    write_json_lines(directory / "supervisions.jsonl", [build_supervision(row) | {"channel": 1} for row in ROWS])
    for manifest in directory.glob("*.jsonl"):
        manifest.with_suffix(".jsonl.gz").write_bytes(gzip.compress(manifest.read_bytes()))
        manifest.unlink()
    for source in (directory / "supervisions.jsonl.gz", directory):
        assert [
            (utterance.start, utterance.end, utterance.channel) for utterance in load_corpus(source).utterances
        ] == [
            (0.5, 1.5, 2),
            (2, 4, 2),
        ]
    command = {"sources": [{"type": "command", "channels": [0, 1], "source": f"touch {directory}/ran"}]}
    with pytest.raises(EmovoteError, match="nothing is run"):
        load_corpus(write_json_lines(directory / "cuts.jsonl", [CUT | {"recording": command}]))


def test_emobox_paths_are_relative_to_parent_directory(tmp_path):
    write_recording(tmp_path / "downloads/own/s1_a.wav", seconds=2)
    entry = {
        "key": "own-s1_a",
        "wav": "downloads/own/s1_a.wav",
        "num_frame": 16000.0,
        "length": 2.0,
        "emo": "sad",
        "channel": 1,
    }
    manifest = write_json_lines(tmp_path / "data/own/fold_1/own_train_fold_1.jsonl", [entry])
    (utterance,) = load_corpus(manifest, pattern="{speaker}_*").utterances
    assert (utterance.file, utterance.speaker, utterance.end) == (str(tmp_path / entry["wav"]), "s1", None)


JSON_KEYS = st.sampled_from(
    "file label start end data annotations result recording supervisions type columns bytes array".split()
)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["a.wav", "joy", "MonoCut", "\0", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(JSON_KEYS, inner, max_size=4),
    max_leaves=12,
)


@given(st.lists(JSON_VALUES, max_size=3))
def test_arbitrary_json_loads_or_raises_with_file_name(tmp_path, values):
    try:
        assert load_corpus(write_json_lines(tmp_path / "odd.jsonl", values)).utterances
    except EmovoteError as error:
        assert "odd.jsonl" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"file": "a.wav", "label": "x"}\n{"file": "b.wav", "lab', "line 2: this is not valid JSON"),
        ('{"file": "a.wav", "label": "x", "label": "y"}', "'label' occurs twice"),
        ('{"file": "a.wav", "label": "x"}\n\n["b.wav"]', "line 3: expected an object"),
        ("[" * 100_000, "recursion"),
    ],
    ids=["truncated", "duplicate-key", "list", "deep"],
)
def test_malformed_manifest_error_has_line_number(tmp_path, text, message):
    with pytest.raises(EmovoteError, match=message):
        load_corpus(write_text(tmp_path / "m.jsonl", text))


def test_hugging_face_audio_directory(tmp_path):
    create_empty_files(tmp_path, "data/train/1.wav", "data/validation/1.wav")
    write_text(tmp_path / "data/train/metadata.csv", "file_name,label\n1.wav,joy")
    write_json_lines(tmp_path / "data/validation/metadata.jsonl", [{"file_name": "1.wav", "label": "rage"}])
    assert [(utterance.id, utterance.label, utterance.fold) for utterance in load_corpus(tmp_path).utterances] == [
        ("train/1.wav", "joy", "train"),
        ("validation/1.wav", "rage", "dev"),
    ]


def test_parquet_shards_with_embedded_audio_and_class_names(tmp_path):
    wav_contents = [write_recording(tmp_path / "x.wav", seconds=index + 1).read_bytes() for index in range(3)]
    features = {"info": {"features": {"label": {"names": ["joy", "rage"], "_type": "ClassLabel"}}}}
    shards = {"train-00000-of-00002": [0, 1], "train-00001-of-00002": [1], "test-00000-of-00001": [2]}
    (data := tmp_path / "hub" / "data").mkdir(parents=True)
    for name, indices in shards.items():
        rows = [{"audio": {"bytes": wav_contents[index], "path": "x.wav"}, "label": index % 2} for index in indices]
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)})
        pyarrow.parquet.write_table(table, data / f"{name}.parquet")
    utterances = load_corpus(tmp_path / "hub").utterances
    assert [(wav_contents.index(utterance.audio), utterance.label, utterance.fold) for utterance in utterances] == [
        (2, "joy", "test"),
        (0, "joy", "train"),
        (1, "rage", "train"),
        (1, "rage", "train"),
    ]
    assert len({utterance.id for utterance in utterances}) == 4


def test_a_data_frame_with_paths_an_index_or_samples(directory, monkeypatch):
    monkeypatch.chdir(directory)
    assert summarize_corpus(load_corpus(FRAME)) == EXPECTED
    timed = FRAME.assign(start=pandas.to_timedelta(FRAME.start, "s"), end=pandas.to_timedelta([1.5, None], "s"))
    assert list_time_ranges(load_corpus(timed.set_index(["file", "start", "end"]))) == [(0.5, 1.5), (2, None)]
    samples = np.ones(800, np.float32)
    frame = pandas.DataFrame({"audio": [{"array": samples, "sampling_rate": 8000}] * 2, "label": [1.0, None]})
    (utterance,) = load_corpus(frame).utterances
    assert (utterance.audio[0] is samples, utterance.audio[1], utterance.label) == (True, 8000, "1")


def write_textgrid(path, command="Save as text file", **tiers):
    grid = parselmouth.TextGrid(0, 6, [*tiers, "clicks"], ["clicks"])
    for tier_number, texts in enumerate(tiers.values(), 1):
        for time in (0.5, 1.5, 2, 4):
            call(grid, "Insert boundary", tier_number, time)
        call(grid, "Set interval text", tier_number, 2, texts[0])
        call(grid, "Set interval text", tier_number, 4, texts[1])
    call(grid, command, str(path))
    return path


@pytest.mark.parametrize("command", ["Save as text file", "Save as short text file", "Save as binary file"])
def test_textgrid_label_tier_with_speaker_tier(directory, command):
    tiers = {"words": ["schön", "so"], "Speaker": ["03", "08"], "affect": ["joy", "rage"]}
    grid = write_textgrid(directory / "talk.TextGrid", command, **tiers)
    assert summarize_corpus(load_corpus(directory)) == summarize_corpus(load_corpus(grid)) == EXPECTED


def test_ambiguous_tiers_and_transcription_tiers(tmp_path):
    create_empty_files(tmp_path, "joy/a.wav", "rage/b.wav")
    write_textgrid(tmp_path / "joy/a.TextGrid", words=["hi", "there"], phones=["h", "t"])
    assert summarize_corpus(load_corpus(tmp_path)) == [("joy/a.wav", "", "joy"), ("rage/b.wav", "", "rage")]
    write_textgrid(tmp_path / "joy/a.TextGrid", anna=["calm", ""], ben=["", "fear"])
    with pytest.raises(EmovoteError, match=r"`tier`.*Tiers: anna, ben"):
        load_corpus(tmp_path)
    assert summarize_corpus(load_corpus(tmp_path, tier="Anna,ben", speaker="tier")) == [
        ("a.wav@0.5-1.5", "anna", "calm"),
        ("a.wav@2-4", "ben", "fear"),
    ]
    write_text(tmp_path / "joy/a.TextGrid", f'#!praat\nwriteFile: "{tmp_path}/ran", "x"')
    with pytest.raises(EmovoteError, match="not a TextGrid"):
        load_corpus(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "0.500000\t1.500000\tjoy\n\\\t100.0\t900.0\n1.700000\t1.700000\tclick\n2.000000\t4.000000\trage\n",
        "Begin Time - msec\tEnd Time - msec\tEmotion\n500\t1500\tjoy\n2000\t4000\trage\n",
        "file,start,end,label\ntalk.wav,0.5,1.5,joy\ntalk.wav,2,4,rage\n",
    ],
    ids=["audacity", "elan", "plain"],
)
def test_time_table_next_to_recording(directory, text):
    labels = write_text(directory / "talk.txt", text)
    assert (
        summarize_corpus(load_corpus(directory))
        == summarize_corpus(load_corpus(labels))
        == [(name, "", label) for name, _, label in EXPECTED]
    )


def test_audformat_table_selection_keeps_speakers_and_partitions(tmp_path):
    write_text(
        tmp_path / "db.yaml",
        "schemes:\n  person: {labels: {'03': {gender: male}, '08': {gender: female}}}\n"
        "splits: {a: {type: train}, b: {type: test}}\n"
        "tables:\n  files: {columns: {speaker: {scheme_id: person}, duration: {}}}\n"
        "  acted: {columns: {emotion: {}}}\n"
        "  heard.train: {split_id: a, columns: {emotion: {}}}\n  heard.test: {split_id: b, columns: {emotion: {}}}\n",
    )
    write_text(tmp_path / "db.files.csv", "file,speaker,duration\na.wav,03,0 days 00:00:02\nb.wav,08,0 days 00:00:03")
    write_text(tmp_path / "db.acted.csv", "file,emotion\na.wav,joy\nb.wav,rage")
    write_text(tmp_path / "db.heard.train.csv", "file,emotion\na.wav,calm")
    write_text(tmp_path / "db.heard.test.csv", "file,emotion\nb.wav,rage")
    with pytest.raises(EmovoteError, match=r"`table` to one of: acted, heard.train, heard.test"):
        load_corpus(tmp_path)
    for corpus in (load_corpus(tmp_path, table="acted"), load_corpus(tmp_path / "db.acted.csv")):
        assert summarize_corpus(corpus) == [("a.wav", "03", "joy"), ("b.wav", "08", "rage")]
    assert [
        (utterance.label, utterance.gender, utterance.fold)
        for utterance in load_corpus(tmp_path, table="heard").utterances
    ] == [
        ("calm", "male", "train"),
        ("rage", "female", "test"),
    ]


def test_mixed_prediction_inputs_keep_order(directory, monkeypatch, caplog):
    monkeypatch.chdir(directory)
    create_empty_files(directory, "calls/b.flac", "calls/a.wav", "calls/a.pdf")
    write_text(directory / "calls/metadata.csv", "file,label,emotion\na.wav,1,joy")
    samples, prebuilt_utterance = np.zeros(10), Utterance("array", "mine")
    inputs = [
        "gone.wav",
        "calls",
        FRAME.drop(columns="label"),
        samples,
        (samples, 8000),
        b"RIFF",
        io.BytesIO(b"fLaC"),
        prebuilt_utterance,
    ]
    with caplog.at_level(logging.INFO, "emovote"):
        utterances = list_utterances(inputs, sampling_rate=16_000)
    talk_path = str(directory / "talk.wav")
    assert [utterance.file for utterance in utterances] == [
        "gone.wav",
        "calls/a.wav",
        "calls/b.flac",
        talk_path,
        talk_path,
        "array",
        "array",
        "bytes",
        "bytes",
        "mine",
    ]
    assert len({utterance.id for utterance in utterances}) == len(utterances)
    assert [(utterance.start, utterance.speaker) for utterance in utterances[3:5]] == [(0.5, "03"), (2, "08")]
    assert [utterances[5].audio[1], utterances[6].audio[1], utterances[8].audio] == [16_000, 8000, b"fLaC"]
    assert "2 files with a non-audio extension" in caplog.text
    assert [
        utterance.file for utterance in list_utterances("calls", corpus_options=CorpusOptions(exclude=["*.wav"]))
    ] == ["calls/b.flac"]
    assert len(list_utterances("calls/metadata.csv")) == len(list_utterances(FRAME)) - 1 == 1


@pytest.mark.parametrize(("source", "message"), [(np.zeros(3), "needs its rate"), (io.StringIO(), "'rb'"), (3, "int")])
def test_unsupported_prediction_input_raises(source, message):
    with pytest.raises(EmovoteError, match=message):
        list_utterances(source)


def test_csv_corpus_imports_no_heavy_library(directory):
    FRAME.to_csv(directory / "t.csv")
    code = f"import sys, emovote.api.arguments as a; a.read_corpora([{str(directory)!r}], {{}}, None)"
    code += "; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"pandas", "pyarrow", "openpyxl", "parselmouth", "yaml"} & set(module_names)
