"""Load tables in every saved form, and the directory formats."""

import csv
import functools
import hashlib
import http.server
import io
import ntpath
import shutil
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import create_empty_files, list_relative_files, load_corpus, summarize_corpus, write_text

import emovote
from emovote import EmovoteError
from emovote.corpus import records, utterances
from emovote.corpus.datasets import download

CLEAN_ROWS = [
    ["file", "speaker", "emotion", "start", "end"],
    ["a/1.wav", "03", "ärger", "0.5", "1.25"],
    ["b/2.wav", "NA", "joy", "", ""],
]
CLEAN_ROWS += [["b/3.wav", "03", "ärger", "2", "3"]]
EXPECTED = [("a/1.wav@0.5-1.25", "03", "ärger"), ("b/2.wav", "NA", "joy"), ("b/3.wav@2-3", "03", "ärger")]


@given(
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header_case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], [["My corpus, 2024; final"], []], [["file"]], [["", "", ""]]]),
    order=st.permutations(range(5)),
    variations=st.sets(
        st.sampled_from(["decimal comma", "backslash", "spaces", "blank rows", "capital", "empty column"])
    ),
)
def test_table_is_invariant_to_dialect_and_encoding(
    tmp_path, separator, encoding, newline, quoting, header_case, title, order, variations
):
    header, *body = [list(row) for row in CLEAN_ROWS]
    for row in body:
        row[0] = row[0].replace("/", "\\" if "backslash" in variations else "/")
        row[3:] = [cell.replace(".", "," if "decimal comma" in variations else ".") for cell in row[3:]]
    body[0][2] = "Ärger" if "capital" in variations else "ärger"
    lines = []
    for row in [list(map(header_case, header)), *body]:
        lines.append(
            [f" {row[i]} " if "spaces" in variations else row[i] for i in order] + [""] * ("empty column" in variations)
        )
        lines += [[], [""] * 5] * ("blank rows" in variations)
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=newline, quoting=quoting).writerows(
        title + lines
    )
    (tmp_path / "T.CSV").write_bytes(text.getvalue().encode(encoding))
    assert summarize_corpus(load_corpus(tmp_path / "T.CSV")) == EXPECTED


@given(
    st.binary(max_size=80)
    | st.text(',;"\n\0 file.wav1-:', max_size=80).map(lambda text: f"file,label,end\n{text}".encode())
)
def test_arbitrary_bytes_load_or_raise_with_the_file_name(tmp_path, content):
    (tmp_path / "odd.csv").write_bytes(content)
    try:
        assert all(utterance.label for utterance in load_corpus(tmp_path / "odd.csv").utterances)
    except EmovoteError as error:
        assert "odd.csv" in str(error)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1252", ["Ärger", "Freude"]),
        ("cp1252", ["colère", "dégoût"]),
        ("cp1252", ["alegría", "enojo"]),
        ("utf-8", ["Moë Dîsä-Geçvövé", "joy 👨‍🔬"]),
        ("cp1251", ["гнев", "радость"]),
    ],
)
def test_legacy_encodings_are_detected(tmp_path, encoding, labels):
    lines = ["file;emotion", *(f"{index}.wav;{labels[index % 2]}" for index in range(12))]
    (tmp_path / "t.csv").write_bytes("\r\n".join(lines).encode(encoding))
    assert set(load_corpus(tmp_path / "t.csv").classes) == set(labels)


def test_workbook_with_notes_sheet_title_row_and_numeric_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Recorded in May"])
    sheet = workbook.create_sheet("Data")
    for row in [
        ["My corpus"],
        [],
        CLEAN_ROWS[0],
        ["a/1.wav", 3, "Ärger ", 0.5, 1.25],
        CLEAN_ROWS[2],
        [],
        [*CLEAN_ROWS[3][:3], 2, 3.0],
    ]:
        sheet.append(row)
    sheet["B4"].number_format = "00"
    workbook.save(tmp_path / "t.xlsx")
    assert summarize_corpus(load_corpus(tmp_path / "t.xlsx")) == EXPECTED


@pytest.mark.parametrize("summary_row", ["Total,,2", "GRAND TOTAL:,,2", ",Sum,2"])
def test_a_summary_row_is_skipped_with_a_note(tmp_path, summary_row):
    table = write_text(
        create_empty_files(tmp_path, "a.wav", "b.wav") / "t.csv", f"file,label,n\na.wav,x,1\nb.wav,y,1\n{summary_row}"
    )
    corpus = load_corpus(table, labelled=False)
    assert (summarize_corpus(corpus), corpus.excluded) == ([("a.wav", "", "x"), ("b.wav", "", "y")], [])
    assert "row 4: skipped" in corpus.notes[-1]


def test_a_recording_named_total_is_not_a_summary_row(tmp_path):
    table = write_text(
        create_empty_files(tmp_path, "a.wav", "total.wav") / "t.csv", "file,label\na,x\ntotal,y\nsum.wav,y"
    )
    assert list_relative_files(load_corpus(table), tmp_path) == ["a.wav", "total.wav", "sum.wav"]


def test_file_name_is_not_decoded_as_utf_7(tmp_path):
    table = write_text(tmp_path / "t.csv", "file,emotion\na+ABCDEFGH-b.wav,joy\n")
    assert list_relative_files(load_corpus(table), tmp_path) == ["a+ABCDEFGH-b.wav"]


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_merged_cells_are_repeated_and_uncalculated_formulas_are_errors(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for row in [["My corpus"], ["file", "label", "speaker"], ["a.wav", "x", "p"], ["b.wav", "y"], ["c.wav", "x"]]:
        sheet.append(row)
    sheet.merge_cells("A1:C1")
    sheet.merge_cells("C3:C4")
    workbook.save(tmp_path / "t.xlsx")
    assert [utterance.speaker for utterance in load_corpus(tmp_path / "t.xlsx").utterances] == ["p", "p", ""]
    sheet["D2"], sheet["D3"] = "end", "=1+1"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(EmovoteError, match="row 3: end = '#VALUE!' is not a time"):
        load_corpus(tmp_path / "t.xlsx")


def test_sheets_are_partitions_or_must_be_selected(tmp_path):
    first, second = [["file", "label"], ["a.wav", "joy"]], [["file", "label"], ["b.wav", "rage"]]
    parts = save_workbook(tmp_path / "t.xlsx", Train=first, Test=second, People=[["speaker", "sex"], [1, "f"]])
    assert [(utterance.id, utterance.fold) for utterance in load_corpus(parts).utterances] == [
        ("a.wav", "train"),
        ("b.wav", "test"),
    ]
    raters = save_workbook(tmp_path / "t.xlsx", Ann=first, Bob=second)
    with pytest.raises(EmovoteError, match=r"Ann, Bob. Select one with `table`"):
        load_corpus(raters)
    assert load_corpus(raters, table="bob").classes == ["rage"]
    with pytest.raises(EmovoteError, match="no sheet 'Cy'"):
        load_corpus(raters, table="Cy")


@pytest.mark.parametrize(
    "member", ["xl/workbook.xml", "xl/worksheets/sheet2.xml", "xl/styles.xml", "[Content_Types].xml"]
)
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"<a/>"])
def test_corrupt_workbook_member_raises_or_loads_all_rows(tmp_path, member, damage):
    with zipfile.ZipFile(save_workbook(tmp_path / "whole.xlsx", Data=CLEAN_ROWS)) as intact:
        members = {name: intact.read(name) for name in intact.namelist()}
    with zipfile.ZipFile(tmp_path / "odd.xlsx", "w") as damaged:
        for name, data in members.items():
            damaged.writestr(name, damage(data) if name == member else data)
    try:
        assert summarize_corpus(load_corpus(tmp_path / "odd.xlsx")) == EXPECTED
    except EmovoteError as error:
        assert "odd.xlsx" in str(error)


def test_workbook_with_overwritten_bytes_raises_or_loads_all_rows(tmp_path):
    intact = save_workbook(tmp_path / "whole.xlsx", Data=CLEAN_ROWS).read_bytes()
    for offset in range(0, len(intact), 97):
        (tmp_path / "odd.xlsx").write_bytes(intact[:offset] + b"\xff" * 6 + intact[offset + 6 :])
        try:
            assert summarize_corpus(load_corpus(tmp_path / "odd.xlsx")) == EXPECTED
        except EmovoteError as error:
            assert "odd.xlsx" in str(error)


def test_files_on_two_drives_have_no_common_directory(monkeypatch):
    monkeypatch.setattr(utterances, "os", SimpleNamespace(sep="\\", path=ntpath))
    assert utterances.find_common_directory([r"C:\data\a.wav", r"D:\data\b.wav"]) == ""
    assert utterances.find_common_directory([r"C:\data\a.wav", r"C:\database\b.wav"]) == "C:\\"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,emotion\na,joy", "no column names audio.*Columns: name, emotion"),
        ("file,mood\na.wav,joy", "`label`. Columns: file, mood"),
        ("file,label,emotion\na.wav,1,joy", "differ"),
        ("file,label,Label\na.wav,joy,joy", "twice"),
        ("file,label,end\na.wav,joy,1,5", "row 2: it has more cells"),
        ('file,label\na.wav,"joy\nb.wav,joy', "line 2.*quotation"),
        ("file,label,start,end\na.wav,joy,3,2", "row 2.*not after"),
        ("file,label,end\na.wav,joy,soon", "'soon' is not a time"),
        ("file;label;start;end\na.wav;joy;0.5;1,234", "'1,234' is ambiguous"),
        ("file,label\n,joy", "names no file"),
        ("file,label\n", "no recordings"),
        ("a.wav,joy\nb.wav,rage", "no header"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(EmovoteError, match=message):
        load_corpus(tmp_path / "t.csv")


def test_numbers_as_spreadsheets_and_pandas_write_them(tmp_path):
    (tmp_path / "t.csv").write_text(
        "file;label;speaker;end\na.wav;1.0;03;1,234.5\nb.wav;1;03;1.234,5\nc.wav;2.0;03;1 234,5"
    )
    assert [
        (utterance.label, utterance.speaker, utterance.end) for utterance in load_corpus(tmp_path / "t.csv").utterances
    ] == [(n, "03", 1234.5) for n in "112"]


def test_table_over_the_row_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_COUNT", 3)
    (tmp_path / "t.csv").write_text("file,label\n" + "a.wav,joy\n" * 5)
    with pytest.raises(EmovoteError, match="limit of 3 rows"):
        load_corpus(tmp_path / "t.csv")


def test_options_select_columns_and_merge_or_filter_labels(tmp_path):
    (tmp_path / "t.csv").write_text(
        "file,Mood,actor\n1.wav,joy,a\n2.wav,glee,b\n3.wav,rage,a\n4.wav,,a\n1.wav,joy,a\n5.wav,x,a"
    )
    corpus = load_corpus(tmp_path / "t.csv", label="mood", speaker="Actor", merge={"GLEE": "joy"}, drop=["x"])
    assert summarize_corpus(corpus) == [("1.wav", "a", "joy"), ("2.wav", "b", "joy"), ("3.wav", "a", "rage")]
    assert [issue.kind for issue in corpus.excluded] == ["unlabelled", "listed twice"]
    assert load_corpus(tmp_path / "t.csv", label="mood", classes=["Rage", "x"]).classes == ["rage", "x"]
    with pytest.raises(EmovoteError, match="Did you mean 'rage'"):
        load_corpus(tmp_path / "t.csv", label="mood", classes=["rge"])


def test_class_directories_skip_hidden_files_and_symlink_loops(tmp_path):
    create_empty_files(
        tmp_path,
        "rude/a.WAV",
        "rude/._a.WAV",
        "polite/deep/b.m4a",
        "polite/Thumbs.db",
        "__MACOSX/c.wav",
        ".git/d.wav",
        "e.wav",
    )
    (tmp_path / "rude" / "loop").symlink_to(tmp_path)
    corpus = load_corpus(tmp_path)
    assert summarize_corpus(corpus) == [("polite/deep/b.m4a", "", "polite"), ("rude/a.WAV", "", "rude")]
    assert [issue.kind for issue in corpus.excluded] == ["unlabelled"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["wav/03a01Fa.wav", "wav/08b02Wc.wav"], [("03", "male", "happiness"), ("08", "female", "anger")]),
        (
            ["Actor_12/03-01-05-01-02-01-12.wav", "Actor_13/03-01-05-01-02-01-13.wav"],
            [("12", "female", "anger"), ("13", "male", "anger")],
        ),
        (
            ["Actor_12/03-01-05-01-02-01-12.wav", "Actor_13/03-01-02-01-02-01-13.wav"],
            [("12", "female", "anger"), ("13", "male", "calm")],
        ),
        (["1001_DFA_ANG_XX.opus", "1040_ITH_SAD_X.opus"], [("1001", "", "anger"), ("1040", "", "sadness")]),
        (
            ["high/03a01Fa.wav", "high/03a01Wa.wav", "low/03a01Ta.wav"],
            [("03", "male", arousal) for arousal in ("high", "high", "low")],
        ),
    ],
)
def test_public_datasets_are_parsed_from_file_names(tmp_path, names, expected):
    assert [
        (utterance.speaker, utterance.gender, utterance.label)
        for utterance in load_corpus(create_empty_files(tmp_path, *names)).utterances
    ] == expected


def test_a_pattern_reads_any_naming_scheme(tmp_path):
    create_empty_files(tmp_path, "s1/07_joy_take_1.wav", "s2/08_rage_2.wav", "x.wav")
    corpus = load_corpus(tmp_path, pattern="{session}/{speaker}_{label}_*", group="session")
    assert [(utterance.speaker, utterance.label, utterance.group) for utterance in corpus.utterances] == [
        ("07", "joy", "s1"),
        ("08", "rage", "s2"),
    ]
    assert [issue.kind for issue in corpus.excluded] == ["misnamed"]
    assert load_corpus(tmp_path, pattern="{speaker:2}?{label:1}*.wav").classes == ["j", "r"]


def test_kaldi_pipe_commands_are_never_executed(tmp_path):
    create_empty_files(tmp_path, "audio/my call.wav")
    contents = {
        "wav.scp": f"r1 audio/my call.wav\nr2 touch {tmp_path}/ran |\n",
        "segments": "u1 r1 0 1.5\nu2 r1 2.0 -1\nu3 r2 0 1\n",
        "utt2spk": "u1 03\nu2\t04\n",
        "utt2emo": "u2 rage\nu1 joy\nu3 joy\n",
        "spk2gender": "03 f\n",
    }
    (directory := tmp_path / "data" / "train").mkdir(parents=True)
    for name, text in contents.items():
        (directory / name).write_text(text)
    corpus = load_corpus(directory)
    assert summarize_corpus(corpus) == [("my call.wav@0-1.5", "03", "joy"), ("my call.wav@2-", "04", "rage")]
    assert (corpus.utterances[0].file, corpus.utterances[0].gender) == (str(tmp_path / "audio/my call.wav"), "female")
    assert [issue.kind for issue in corpus.excluded] == ["a command"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("storage", ["csv", "parquet", "pkl"])
def test_an_audformat_database_with_speakers_in_other_tables(tmp_path, storage):
    (tmp_path / "db.yaml").write_text(
        "schemes:\n  speaker: {dtype: str, labels: speaker}\n"
        "tables:\n  emotion: {type: segmented, columns: {emotion: {}}}\n"
        "  files: {type: filewise, columns: {speaker: {}}}\n"
        "misc_tables:\n  speaker: {levels: {speaker: str}, columns: {gender: {}}}\n"
    )
    times = {"start": pandas.to_timedelta([0.5, 0], "s"), "end": pandas.to_timedelta([61.25, None], "s")}
    tables = {
        "emotion": {"file": ["a.wav", "b.wav"], **times, "emotion": ["joy", "rage"]},
        "files": {"file": ["b.wav", "a.wav"], "speaker": ["08", "03"]},
        "speaker": {"speaker": ["03", "08"], "gender": ["male", "female"]},
    }
    for name, columns in tables.items():
        getattr(pandas.DataFrame(columns), f"to_{storage.replace('pkl', 'pickle')}")(tmp_path / f"db.{name}.{storage}")
    if storage == "pkl":
        with pytest.raises(EmovoteError, match="pickle can run code"):
            load_corpus(tmp_path)
    else:
        assert summarize_corpus(load_corpus(tmp_path)) == [("a.wav@0.5-61.25", "03", "joy"), ("b.wav", "08", "rage")]
        assert [utterance.gender for utterance in load_corpus(tmp_path).utterances] == ["male", "female"]


def test_named_corpus_is_downloaded_verified_and_cached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive = Path(
        shutil.make_archive(
            "served/emodb", "zip", create_empty_files(tmp_path / "source", "wav/03a01Fa.wav", "wav/08a01Wa.wav")
        )
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, checksum = (
            f"http://127.0.0.1:{server.server_port}/emodb.zip",
            hashlib.md5(archive.read_bytes()).hexdigest(),
        )
        for archive_url, expected, message in ((url, "0" * 32, "checksum"), (f"{url}x", checksum, "status 404")):
            monkeypatch.setitem(download.ARCHIVES, "emodb", download.Archive(archive_url, f"md5:{expected}", "a test"))
            with pytest.raises(EmovoteError, match=message):
                load_corpus("emodb")
        monkeypatch.setitem(download.ARCHIVES, "emodb", download.Archive(url, f"md5:{checksum}", "a test"))
        assert load_corpus("emodb").classes == ["anger", "happiness"]
        server.shutdown()
    assert load_corpus("emodb").classes == ["anger", "happiness"]
    create_empty_files(tmp_path, "emodb/03a01Ta.wav")
    assert load_corpus("emodb").classes == ["sadness"]


@pytest.mark.parametrize(
    ("name", "counts"), [("emodb", (535, 10, 7)), ("ravdess", (1440, 24, 8)), ("cremad", (7442, 91, 6))]
)
def test_the_real_corpora_have_their_published_counts(shared, name, counts):
    corpus = load_corpus(shared / name)
    assert (
        len(corpus.utterances),
        len({utterance.speaker for utterance in corpus.utterances}),
        len(corpus.classes),
    ) == counts
    assert {utterance.gender for utterance in corpus.utterances} == {"female", "male"}
    for table in (shared / name).glob("[pe]*.csv"):
        assert [(utterance.id, utterance.label, utterance.gender) for utterance in load_corpus(table).utterances] == [
            (utterance.id, utterance.label, utterance.gender) for utterance in corpus.utterances
        ]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("banglaser", (1464, 34, 5)),
        ("indowave", (300, 10, 5)),
        ("emotale", (800, 18, 5)),
        ("emovo", (588, 6, 7)),
        ("urdu", (400, 29, 4)),
    ],
)
def test_real_corpus_with_a_table_loads_from_its_directory(shared, name, counts):
    corpus = load_corpus(shared / name)
    assert (
        len(corpus.utterances),
        len({utterance.speaker for utterance in corpus.utterances}),
        len(corpus.classes),
    ) == counts
    assert corpus.utterances == load_corpus(shared / name / "table.csv").utterances
    assert not corpus.dataset_name


def test_workbook_over_the_column_limit_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["file", "emotion", *(f"feature {index}" for index in range(1000)), "speaker"])
    workbook.save(tmp_path / "wide.xlsx")
    with pytest.raises(EmovoteError, match=r"wide\.xlsx, row 1: it has more than 1,000 columns"):
        emovote.check(tmp_path / "wide.xlsx")
