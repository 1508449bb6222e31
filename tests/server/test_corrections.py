"""Reading and writing the corrections table."""

import csv
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
from support import read_csv, synthesize_tone, write_table, write_wav

from emovote.api.arguments import read_corpora
from emovote.audio.decoding import load_audio
from emovote.core.errors import EmovoteError
from emovote.corpus.records import Utterance
from emovote.server.annotation.corrections import CorrectionTable, get_default_table_path


def read_corpus(source, **options):
    (corpus,) = read_corpora([source], {}, None, **options)
    return corpus


def get_metadata(utterance):
    return [getattr(utterance, name) for name in ("file", "start", "end", "channel", "track", "speaker", "gender")]


@pytest.fixture
def call_path(tmp_path):
    return str(
        write_wav(tmp_path / "audio" / "call.wav", np.stack([synthesize_tone(220, 4), synthesize_tone(330, 4)], 1))
    )


def test_time_ranges_channels_and_speakers_round_trip(call_path, tmp_path):
    utterances = [
        Utterance("a", call_path, start=0.0, end=1.2345678, channel=2, speaker="007", gender="female"),
        Utterance("b", call_path, start=1.5, end=3.0, channel=1, track=1, speaker="Zoë, the caller"),
        Utterance("c", call_path, start=2.0, speaker="x"),
        Utterance("d", call_path, speaker="x"),
    ]
    corrections = CorrectionTable(tmp_path / "c.csv")
    for utterance, label in zip(utterances, ["anger", "calm", "anger", "calm"], strict=True):
        corrections.save(utterance, {"label": "wrong"})
        corrections.save(utterance, {"label": label, "original": "sadness", "predicted": "fear"})
    corpus = read_corpus(corrections.path)
    assert list(map(get_metadata, corpus.utterances)) == list(map(get_metadata, utterances))
    assert [utterance.label for utterance in corpus.utterances] == ["anger", "calm", "anger", "calm"]
    assert list(CorrectionTable(corrections.path).read_records()) == list(map(corrections.get_clip_key, utterances))


@pytest.mark.parametrize("text", ["=1+1", "+ve", "-x", "@home", '"a", b', "~", "'q", "злость"])
def test_formula_characters_are_escaped_and_round_trip(text, tmp_path):
    file = str(write_wav(tmp_path / text / "a.wav", synthesize_tone()))
    utterance = Utterance(text, file, speaker=text)
    CorrectionTable(tmp_path / "c.csv").save(utterance, {"label": text, "original": text})
    (cells,) = read_csv(tmp_path / "c.csv")
    assert not [cell for cell in cells.values() if cell.startswith(("=", "+", "-", "@"))]
    (reloaded,) = read_corpus(tmp_path / "c.csv").utterances
    assert (reloaded.file, reloaded.label, reloaded.speaker) == (file, text, text)


@pytest.mark.parametrize("has_table", [True, False])
@pytest.mark.parametrize("name", ["table.corrections.csv", "metadata.csv"])
def test_corrections_table_does_not_change_its_directorys_corpus(name, has_table, tmp_path):
    files = [
        write_wav(tmp_path / label / f"{index}.wav", synthesize_tone(200 + index))
        for index, label in enumerate(["anger", "calm"])
    ]
    if has_table:
        write_table(tmp_path / "table.csv", [{"file": file, "emotion": file.stem} for file in files])
    before, corrections = read_corpus(tmp_path), CorrectionTable(tmp_path / name)
    for utterance in before.utterances:
        corrections.save(utterance, {"label": "fear"})
    assert (read_corpus(tmp_path).description, read_corpus(tmp_path).utterances) == (
        before.description,
        before.utterances,
    )
    for utterance in before.utterances:
        corrections.remove(utterance)
    assert read_corpus(tmp_path).utterances == before.utterances
    assert CorrectionTable(corrections.path).read_records() == {}


def test_concurrent_writers_lose_no_rows(call_path, tmp_path):
    def write_corrections(writer_index):
        corrections = CorrectionTable(tmp_path / "c.csv")
        for index in range(8):
            corrections.save(
                Utterance("u", call_path, start=writer_index + index / 10, end=9.0), {"label": f"w{writer_index}"}
            )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_corrections, range(3)))
    assert sorted(row["label"] for row in read_csv(tmp_path / "c.csv")) == sorted(["w0", "w1", "w2"] * 8)


def test_a_table_that_a_spreadsheet_saved_again_keeps_its_rows_and_notes(call_path, tmp_path):
    first, second = (
        Utterance("u", call_path, start=start, end=3.25, channel=2, speaker="Jürgen") for start in (0.5, 1.5)
    )
    corrections = CorrectionTable(tmp_path / "c.csv")
    corrections.save(first, {"label": "anger"})
    edited = pandas.read_csv(corrections.path).assign(note="laughs; coughs")
    edited.to_csv(corrections.path, sep=";", decimal=",", encoding="utf-8-sig", index=False)
    corrections.save(first, {"label": "fear"})
    corrections.save(second, {"label": "calm"})
    assert [(row["label"], row["note"]) for row in read_csv(corrections.path)] == [
        ("fear", "laughs; coughs"),
        ("calm", ""),
    ]


EDITED_GRID = [
    ["Reviewed in March", "", "", "", "", "", "", ""],
    ["File", "start", "end", "Label", "Rater", "corrected_at", "", "note"],
    ["audio/call.wav", "0", "1", "anger", "Ann", "2026-03-01", "check this", ""],
    ["audio/call.wav", "0", "1", "fear", "Bo", "2026-03-02", "", "", "beyond the header"],
    ["audio/call.wav", "1", "2", "calm", "", "2026-03-02", "no header", ""],
    [],
    ["", "", "", "", "", "", "", "3 rows so far"],
]


def write_edited_table(path, separator=",", encoding="utf-8"):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(EDITED_GRID)
    return CorrectionTable(path)


def read_filled_cells(path):
    with path.open(encoding="utf-8", newline="") as file:
        return {(i, j): cell for i, row in enumerate(csv.reader(file)) for j, cell in enumerate(row) if cell}


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_saving_and_removing_keep_every_cell_that_the_user_added(separator, encoding, call_path, tmp_path):
    corrections = write_edited_table(tmp_path / "c.csv", separator, encoding)
    expected = {(i, j): cell for i, row in enumerate(EDITED_GRID) for j, cell in enumerate(row) if cell}
    existing, new = Utterance("a", call_path, start=1, end=2), Utterance("b", call_path, start=2, end=3)
    corrections.save(new, {"label": "joy"})
    assert read_filled_cells(corrections.path).items() >= (expected | {(7, 3): "joy"}).items()
    corrections.remove(new)
    corrections.remove(existing)
    del expected[4, 3]
    cells = read_filled_cells(corrections.path)
    assert cells.items() >= expected.items()
    assert (4, 3) not in cells and (7, 0) not in cells
    corrections.save(existing, {"label": "sadness"})
    assert [read_filled_cells(corrections.path)[4, column] for column in (3, 6)] == ["sadness", "no header"]
    assert CorrectionTable(corrections.path).read_records() == corrections.read_records()


def test_a_recording_with_several_rows_is_not_changed(call_path, tmp_path):
    corrections, utterance = write_edited_table(tmp_path / "c.csv"), Utterance("a", call_path, start=0, end=1)
    content = corrections.path.read_bytes()
    with pytest.raises(EmovoteError, match="rows 3, 4 are all about this recording"):
        corrections.save(utterance, {"label": "joy"})
    with pytest.raises(EmovoteError, match="rows 3, 4"):
        corrections.remove(utterance)
    assert corrections.path.read_bytes() == content
    assert corrections.find_conflicts("label") == {corrections.get_clip_key(utterance)}


def test_a_table_of_release_0_3_0_opens_and_keeps_its_columns(call_path, tmp_path):
    content = (
        "file,start,end,channel,track,speaker,gender,label,original,predicted,picked_by,utterance,corrected_at\n"
        "audio/call.wav,0.5,1.5,2,,'=x,,anger,fear,neutral,error,a,2027-01-08T12:05:09+00:00\n"
    )
    (tmp_path / "c.csv").write_text(content)
    corrections = CorrectionTable(tmp_path / "c.csv")
    cells = corrections.read_records()[
        corrections.get_clip_key(Utterance("a", call_path, start=0.5, end=1.5, channel=2))
    ]
    assert (cells["label"], cells["speaker"], cells["picked_by"]) == ("anger", "=x", "error")
    corrections.save(Utterance("b", call_path), {"label": "calm"})
    assert corrections.path.read_text().startswith(content)


def test_the_table_moves_with_its_corpus(call_path, tmp_path):
    CorrectionTable(get_default_table_path(tmp_path / "audio")).save(Utterance("u", call_path), {"label": "anger"})
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    (key,) = CorrectionTable(moved / "audio.corrections.csv").read_records()
    assert key.file == str(moved / "audio" / "call.wav")


def test_audio_without_a_portable_path_is_copied(tmp_path):
    wav = write_wav(tmp_path / os.fsdecode(b"caf\xe9.wav"), synthesize_tone())
    utterances = [
        Utterance("a", str(wav)),
        Utterance("b", str(tmp_path / "data.parquet" / "b.wav"), audio=wav.read_bytes()),
        Utterance("c", str(tmp_path / "data.parquet" / "c.wav"), audio=(synthesize_tone(), 16_000)),
    ]
    corrections = CorrectionTable(tmp_path / "c.csv")
    for utterance in utterances:
        corrections.save(utterance, {"label": "anger"})
    for original, copy in zip(utterances, read_corpus(corrections.path).utterances, strict=True):
        assert np.array_equal(load_audio(copy.clip), load_audio(original.clip))
    assert list(CorrectionTable(corrections.path).read_records()) == list(map(corrections.get_clip_key, utterances))
    assert [utterance.file for utterance in read_corpus(tmp_path, labelled=False).utterances] == [str(wav)]
