"""Missing values, spellings of one id, ambiguous numbers, and times that refer to another recording."""

from dataclasses import replace

import openpyxl
import pytest
from support import write_table
from support.corpus import list_time_ranges, load_corpus, summarize_corpus, write_recording, write_text

import emovote
from emovote import EmovoteError
from emovote.core.text import validate_file_size
from emovote.evaluation.leakage.overlap import SpeakerId, _match_speaker_names
from emovote.inference.serialization.provenance import Provenance

MARKERS = ["N/A", "n.a.", "?", "-", "--", "\u2014", ".", "NA", "nan", "NULL", "None", "<NA>", "#N/A", "Unknown", "-99"]


def write_column(directory, column, cells):
    rows = [{"file": f"{index}.wav", "label": "joy", column: cell} for index, cell in enumerate(cells)]
    return write_table(directory / "t.csv", rows)


def read_column(directory, cells):
    return [
        utterance.ratings["x"] for utterance in load_corpus(write_column(directory, "x", cells), target="x").utterances
    ]


@pytest.mark.parametrize("marker", MARKERS)
def test_a_marker_is_missing_in_labels_and_speakers(tmp_path, marker):
    corpus = load_corpus(write_column(tmp_path, "label", ["joy", marker, "sad", marker]))
    assert corpus.classes == ["joy", "sad"]
    assert [issue.kind for issue in corpus.excluded] == ["unlabelled"] * 2
    assert f"2 labels as missing (unlabelled): {marker} (2)" in corpus.notes[-1]
    corpus = load_corpus(write_column(tmp_path, "speaker", ["s1", marker, "s2"]))
    assert [utterance.speaker for utterance in corpus.utterances] == ["s1", "", "s2"]


@pytest.mark.parametrize("marker", MARKERS[:-1])
def test_a_marker_is_missing_in_ratings(tmp_path, marker):
    assert read_column(tmp_path, ["1", marker, "2"]) == [1, 2]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["PA", "NA", "neutral"], {}),
        (["mild", "none", "severe"], {}),
        (["+", "-", "0"], {}),
        (["neutral", "unknown", "sad"], {"classes": "neutral,Unknown,sad"}),
        (["neutral", "none", "sad"], {"merge": {"none": "none"}}),
    ],
)
def test_marker_is_a_class_if_it_is_a_code_or_is_requested(tmp_path, cells, options):
    corpus = load_corpus(write_column(tmp_path, "label", cells), **options)
    assert [utterance.label for utterance in corpus.utterances] == cells
    assert f"Read as a class, and not as missing: {cells[1]} (1)" in corpus.notes[-1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3", "03", "3.0", " 3 ", "\uff13", "30"], ["03"] * 5 + ["30"]),
        (["Spk 03", "spk3", "SPK_3"], ["Spk 03"] * 3),
        (["Anna", "anna "], ["anna"] * 2),
        (["1_11", "11_1", "1.10", "1.1", "Nat", "Nan", "0"], ["1_11", "11_1", "1.10", "1.1", "Nat", "Nan", "0"]),
    ],
)
def test_spellings_of_one_id_are_one_speaker(tmp_path, cells, expected):
    utterances = load_corpus(write_column(tmp_path, "speaker", cells)).utterances
    assert [utterance.speaker for utterance in utterances] == [utterance.group for utterance in utterances] == expected


def test_merged_spellings_are_reported(tmp_path):
    assert "read 3 as 03" in load_corpus(write_column(tmp_path, "speaker", ["03", "3"])).notes[-1]


def test_no_fold_separates_the_spellings_of_one_id_in_two_corpora(rows, tmp_path):
    speaker_indices = {name: index for index, name in enumerate(dict.fromkeys(row["speaker"] for row in rows))}
    tables = [
        write_table(
            tmp_path / name, [row | {"speaker": f"{speaker_indices[row['speaker']]:0{width}}"} for row in subset]
        )
        for name, width, subset in (("a.csv", 1, rows[::2]), ("b.csv", 2, rows[1::2]))
    ]
    run = emovote.evaluate(tables, config="quick", split="loso", jobs=1)
    assert [{run.utterances[index].speaker for index in fold.test} for fold in run.folds] == [
        {name} for name in ("00", "01", "02", "03")
    ]


@pytest.mark.parametrize(
    ("trained", "tested", "expected"),
    [("03", "3", True), ("3", "003", True), ("S01", "s1", True), ("3", "30", False), ("Unknown", "3", None)],
)
def test_a_saved_model_recognizes_another_spelling_of_a_speaker(trained, tested, expected):
    """Releases up to 0.3.0 stored a digest of the table's own spelling only."""
    provenance = Provenance.from_training_data({"": {trained}}, [])
    assert _match_speaker_names(provenance, {SpeakerId("", tested)}).seen is expected
    assert _match_speaker_names(replace(provenance, speakers={}), {SpeakerId("", "NA")}).seen is None


@pytest.mark.parametrize("split", [None, "speaker"])
def test_unknown_speakers_never_count_as_unseen(rows, tmp_path, split):
    """The layout of MSP-Podcast, on synthetic speech."""
    speakers = dict.fromkeys(row["speaker"] for row in rows)
    partitions = dict(zip(speakers, ("Train", "Train", "Development", "Test1"), strict=True))
    table = [
        {
            "FileName": row["file"],
            "EmoClass": row["emotion"][0].upper(),
            "SpkrID": "Unknown" if index < 32 and index % 4 == 0 else row["speaker"],
            "Gender": "Unknown",
            "Split_Set": partitions[row["speaker"]],
        }
        for index, row in enumerate(rows)
    ]
    options = {"label": "EmoClass", "speaker": "SpkrID", "split": split, "config": "quick", "jobs": 1}
    run = emovote.evaluate(write_table(tmp_path / "labels_consensus.csv", table), **options)
    assert run.split["speakers_seen"] is None
    assert {utterance.gender for utterance in run.utterances} == {""}
    assert any("The speaker is missing for 8 utterances" in note for note in run.notes)
    if split is None:
        assert [(len(fold.train), len(run.dev.test), len(fold.test)) for fold in run.folds] == [(32, 16, 16)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,452", "2,5"], [1.452, 2.5]),
        (["4,333", "3", "5"], [4.333, 3, 5]),
        (["4.333", "1.667"], [4.333, 1.667]),
        (["120.125", "130"], [120.125, 130]),
        (["1,452", "850.5"], [1452, 850.5]),
        (["1.452", "850,5"], [1452, 850.5]),
        (["1,452", "1,200,000"], [1452, 1_200_000]),
        (["1.452", "2.100,5"], [1452, 2100.5]),
        (["1 452", "2 100"], [1452, 2100]),
    ],
)
def test_separator_is_inferred_from_the_whole_column(tmp_path, cells, expected):
    assert read_column(tmp_path, cells) == expected


@pytest.mark.parametrize("cells", [["850", "1,452"], ["850", "1.452"], ["", "1,452", "1,203"], ["12", "1,452", "80"]])
def test_an_ambiguous_number_is_rejected_by_row(tmp_path, cells):
    with pytest.raises(EmovoteError, match=r"row 3: its x is '1.452', which is ambiguous.*thousands separator"):
        read_column(tmp_path, cells)


@pytest.mark.parametrize("code", [-99, -999, -9, -1, 9, 99, 999, 88])
def test_a_missing_value_code_is_rejected_by_row(tmp_path, code):
    with pytest.raises(EmovoteError, match=f"row 7: its x is {code}, a missing-value code.* from 1 to 5"):
        read_column(tmp_path, [1, 2, 3, 4, 5, code])


@pytest.mark.parametrize(
    "ratings",
    [[1, 3, 5, 7, 9], [1, 5, 9], [-1, 0, 1, 2, 3], [-1, 1], [10, 20, 45, 99], [-99, -40, 0, 60], [70, 71, 77]],
)
def test_value_within_the_scale_is_not_a_missing_code(tmp_path, ratings):
    assert read_column(tmp_path, ratings) == ratings


@pytest.mark.parametrize(
    ("times", "column"), [(",6", "start"), ("?,0.5", "start"), ("N/A,N/A", "start"), ("0.5,", "end"), ("5,?", "end")]
)
def test_unknown_time_is_rejected(tmp_path, times, column):
    table = write_text(tmp_path / "t.csv", f"file,label,start,end\na.wav,x,1,2\na.wav,y,{times}")
    with pytest.raises(EmovoteError, match=f"row 3: its '{column}' is missing"):
        load_corpus(table)


def test_missing_times_default_to_the_file_boundaries(tmp_path):
    table = write_text(tmp_path / "t.csv", "file,label,start,end\na.wav,x,,1\na.wav,x,1,2\na.wav,x,2,\nb.wav,y,N/A,-")
    assert list_time_ranges(load_corpus(table)) == [(0, 1), (1, 2), (2, None), (None, None)]


def test_times_within_a_source_dialog_are_rejected_with_the_option_that_ignores_them(tmp_path):
    """The layout of IEMOCAP: each file is one utterance, while the times refer to the dialog."""
    for index in range(4):
        write_recording(tmp_path / "sentences" / f"Ses01_{index}.wav", seconds=2)
    rows = [
        {"start_time": 5 * index + 0.5, "end_time": 5 * index + 2.5, "wav_file": f"Ses01_{index}", "emo": "x"}
        for index in range(4)
    ]
    table = write_table(tmp_path / "labels.csv", rows)
    with pytest.raises(EmovoteError, match=r"`ignore_columns=\['start_time', 'end_time'\]`"):
        emovote.check(table, pattern="{speaker}_*", jobs=1)
    assert list_time_ranges(load_corpus(table, ignore_columns=["start_time", "end_time"])) == [(None, None)] * 4
    write_table(table, [row | {"start_time": 0.5, "end_time": 2.2} for row in rows])
    assert list_time_ranges(load_corpus(table)) == [(0.5, 2.2)] * 4


@pytest.mark.parametrize("title_row_count", [49, 50, 51, 300])
@pytest.mark.parametrize("title", [["A note"], ["Recorded in Bonn", "2024"], []])
def test_a_header_is_found_below_many_title_rows(tmp_path, title, title_row_count):
    rows = [*[title] * title_row_count, ["file", "speaker", "label"], ["a.wav", "s1", "joy"]]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    for table in (write_text(tmp_path / "t.csv", "\n".join(map(";".join, rows))), tmp_path / "t.xlsx"):
        assert summarize_corpus(load_corpus(table)) == [("a.wav", "s1", "joy")]


def test_header_beyond_the_search_limit_raises_a_header_error(tmp_path):
    with pytest.raises(EmovoteError, match=r"no header.*first 1,000 rows"):
        load_corpus(write_text(tmp_path / "t.csv", "A note\n" * 1000 + "file,label\na.wav,joy"))


def test_size_error_shows_exact_byte_counts(tmp_path):
    with pytest.raises(EmovoteError, match=r"1,048,577 bytes is over the limit of 1 MB \(1,048,576 bytes\)"):
        validate_file_size(write_text(tmp_path / "corpus.toml", "#" * (2**20 + 1)), 2**20)
