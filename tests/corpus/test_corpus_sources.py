"""Resolution of a table's audio paths, and interpretation of a corpus directory."""

import shutil

import pytest
from support.corpus import create_empty_files, list_relative_files, load_corpus, summarize_corpus, write_text

from emovote import EmovoteError


@pytest.mark.parametrize(
    "cell",
    [
        "Rec{}",
        "rec{}.WAV",
        "day1/rec{}",
        "sounds\\day1\\rec{}.wav",
        "rec{}.mp3",
        "rec{}.eaf",
        "/home/someone/study/day1/rec{}.wav",
        "C:\\Users\\someone\\rec{}.wav",
        "{{data_root}}/day1/rec{}.wav",
        "https://example.org/bucket/rec{}.wav?token=1",
        "/data/upload/3/0a1b2c3d-rec{}.wav",
        "/data/local-files/?d=sounds%2Fday1%2Frec{}.wav",
    ],
)
def test_file_column_is_detected_from_audio_paths(tmp_path, cell):
    create_empty_files(tmp_path, "sounds/day1/rec1.wav", "sounds/day1/rec2.wav")
    rows = [f"{row_number};{cell.format(row_number)};p{row_number};joy" for row_number in (1, 2)]
    table = write_text(tmp_path / "list.csv", "\n".join(["My study", "Nr;Aufnahme;Participant;Emotion", *rows]))
    for source in (table, tmp_path):
        assert list_relative_files(load_corpus(source), tmp_path) == ["sounds/day1/rec1.wav", "sounds/day1/rec2.wav"]
        assert [utterance.speaker for utterance in load_corpus(source).utterances] == ["p1", "p2"]


def test_saved_predictions_are_labels_only_if_selected(tmp_path):
    create_empty_files(tmp_path, "joy/a.wav", "sad/b.wav")
    write_text(tmp_path / "rows.csv", "file,label,p_fear,error\njoy/a.wav,fear,0.9,\nsad/b.wav,fear,0.8,")
    assert load_corpus(tmp_path).classes == ["joy", "sad"]
    assert load_corpus(tmp_path, table="rows.csv").classes == ["fear"]


def test_nonstandard_header_requires_label_option(tmp_path):
    table = write_text(
        create_empty_files(tmp_path, "a.wav", "b.wav") / "t.csv", "Studie\n\nTon;Wer;Gefühl\na;1;Wut\nb;2;Angst"
    )
    with pytest.raises(EmovoteError, match=r"`label`. Columns: ton, wer, gefühl"):
        load_corpus(table)
    assert summarize_corpus(load_corpus(table, label="Gefühl", speaker="wer")) == [
        ("a.wav", "1", "Wut"),
        ("b.wav", "2", "Angst"),
    ]


def test_ambiguous_file_columns_are_reported(tmp_path):
    create_empty_files(tmp_path, "clean/a.wav", "noisy/a.wav")
    table = write_text(tmp_path / "t.csv", "dry,wet,label\nclean/a.wav,noisy/a.wav,joy")
    with pytest.raises(EmovoteError, match=r"'dry' and 'wet'.*`file_column`"):
        load_corpus(table)
    assert list_relative_files(load_corpus(table, file_column="Wet"), tmp_path) == ["noisy/a.wav"]
    corpus = load_corpus(write_text(table, "dry,file,label\nclean/a.wav,noisy/a.wav,joy"))
    assert list_relative_files(corpus, tmp_path) == ["noisy/a.wav"]
    assert "'file' and 'dry'" in corpus.notes[0]
    assert list_relative_files(
        load_corpus(write_text(table, "filename,path,label\na.wav,clean/a.wav,joy")), tmp_path
    ) == ["clean/a.wav"]
    assert list_relative_files(load_corpus(write_text(table, "folder,file,label\nnoisy,a.wav,joy")), tmp_path) == [
        "noisy/a.wav"
    ]


def test_ambiguous_file_name_is_reported(tmp_path):
    table = write_text(create_empty_files(tmp_path, "wav/a.wav", "mp3/a.mp3") / "t.csv", "clip,label\na,joy")
    with pytest.raises(EmovoteError, match=r"'a' matches 2 files, such as mp3/a.mp3 and wav/a.wav"):
        load_corpus(table)
    assert list_relative_files(load_corpus(table, exclude="*.mp3"), tmp_path) == ["wav/a.wav"]
    assert list_relative_files(load_corpus(table, audio=tmp_path / "mp3"), tmp_path) == ["mp3/a.mp3"]


def test_audio_option_overrides_existing_paths(tmp_path):
    table = write_text(
        create_empty_files(tmp_path, "raw/a.wav", "denoised/a.wav") / "t.csv", f"file,label\n{tmp_path}/raw/a.wav,joy"
    )
    assert list_relative_files(load_corpus(table, audio=tmp_path / "denoised"), tmp_path) == ["denoised/a.wav"]


def test_missing_file_is_not_replaced_by_same_name_in_other_directory(tmp_path):
    create_empty_files(tmp_path, "joy/1.wav", "joy/2.wav", "rage/1.wav")
    table = write_text(tmp_path / "t.csv", "file,label\njoy/1.wav,joy\nrage/2.wav,rage\ngone/2.wav,fear")
    assert list_relative_files(load_corpus(table), tmp_path) == ["joy/1.wav", "rage/2.wav", "gone/2.wav"]
    write_text(table, "file,label\n/old/joy/1.wav,joy\n/old/rage/2.wav,rage")
    assert [utterance.file for utterance in load_corpus(table).utterances] == [
        str(tmp_path / "joy/1.wav"),
        "/old/rage/2.wav",
    ]
    write_text(table, "file,label\n/old/joy/2.wav,joy\n/old/fear/2.wav,fear")
    with pytest.raises(EmovoteError, match="could be either"):
        load_corpus(table)


def test_error_is_short_and_lists_columns(tmp_path):
    table = write_text(
        tmp_path / "t.csv", ",".join(f"c{index}" for index in range(500)) + "\n" + ",".join(["x" * 900] * 500)
    )
    with pytest.raises(EmovoteError, match=r"Columns: c0, c1.* and 488 more") as error_info:
        load_corpus(table)
    assert len(str(error_info.value)) < 500


def test_directory_uses_its_table_unless_pattern_is_set(tmp_path):
    create_empty_files(tmp_path, "anna/1.wav", "ben/2.wav", "ben/3.wav", "notes.pdf")
    write_text(tmp_path / "README.txt", 'Recorded in May, "mostly\nindoors; see a, b, c, d')
    write_text(tmp_path / "people.csv", "speaker,age\nanna,31")
    write_text(tmp_path / "info" / "labels.csv", "file,emotion\nanna/1.wav,joy\nben/2.wav,rage")
    corpus = load_corpus(tmp_path)
    assert (corpus.classes, corpus.sources) == (["joy", "rage"], [tmp_path / "info" / "labels.csv"])
    assert "3 files with a non-audio extension" in corpus.notes[0]
    assert "1 audio file that no row references" in corpus.notes[-1]
    assert load_corpus(tmp_path, pattern="{label}/*").classes == ["anna", "ben"]


def test_malformed_or_ambiguous_tables_in_directory_raise(tmp_path):
    create_empty_files(tmp_path, "anna/1.wav", "ben/2.wav")
    write_text(tmp_path / "ann.csv", 'file,emotion\nanna/1.wav,"joy\nben/2.wav,rage')
    with pytest.raises(EmovoteError, match=r"ann.csv, line 2"):
        load_corpus(tmp_path)
    write_text(tmp_path / "ann.csv", "file,emotion\nanna/1.wav,joy")
    write_text(tmp_path / "bob.csv", "file,emotion\nben/2.wav,rage")
    with pytest.raises(EmovoteError, match=r"ann.csv, bob.csv"):
        load_corpus(tmp_path)
    assert load_corpus(tmp_path, table="bob").classes == load_corpus(tmp_path, exclude=["ann.csv"]).classes == ["rage"]


def test_predictions_and_reject_lists_are_not_metadata_tables(tmp_path):
    create_empty_files(tmp_path, "joy/1.wav", "rage/2.wav", "rage/3.wav")
    write_text(
        tmp_path / "answers.csv", "file,start,end,label,p_a,p_b,error\njoy/1.wav,0,1,a,1,0,\nrage/2.wav,0,1,a,1,0,"
    )
    write_text(tmp_path / "run/tables/errors.csv", "utterance,label,predicted,confidence\njoy/1.wav,joy,rage,0.9")
    write_text(tmp_path / "rejects.csv", "file,why\nrage/3.wav,noisy")
    assert load_corpus(tmp_path).classes == ["joy", "rage"]


@pytest.mark.parametrize(
    ("layout", "has_speakers"),
    [
        ("export/audio/{label}/{speaker}.wav", False),
        ("{label}/{speaker}/x.wav", False),
        ("{speaker}/{label}/x.wav", True),
    ],
)
def test_wrappers_and_speakers_are_not_classes(tmp_path, layout, has_speakers):
    for label in ("angry", "sad"):
        create_empty_files(tmp_path, *(layout.format(label=label, speaker=name) for name in ("Actor_1", "Actor_2")))
    corpus = load_corpus(tmp_path)
    assert corpus.classes == ["angry", "sad"]
    assert {utterance.speaker for utterance in corpus.utterances} == ({"Actor_1", "Actor_2"} if has_speakers else {""})


def test_emotions_repeated_under_outer_directories_are_classes(tmp_path):
    create_empty_files(tmp_path, "high/angry/1.wav", "high/happy/2.wav", "low/sad/3.wav")
    assert load_corpus(tmp_path).classes == ["high", "low"]
    create_empty_files(tmp_path, "low/angry/4.wav")
    assert load_corpus(tmp_path).classes == ["angry", "happy", "sad"]
    assert [utterance.speaker for utterance in load_corpus(tmp_path, speaker="folder").utterances] == [
        "high",
        "high",
        "low",
        "low",
    ]


def test_suggested_pattern_parses_speaker_emotion_directories(tmp_path):
    create_empty_files(tmp_path, "OAF_angry/1.wav", "OAF_Sad/1.wav", "YAF_angry/1.wav", "YAF_sad/1.wav")
    pattern = load_corpus(tmp_path).notes[0].split("'")[1]
    assert load_corpus(tmp_path, pattern=pattern).classes == ["angry", "sad"]


@pytest.mark.parametrize(
    "invalid_stem", ["03-01-02-01-03-01-01", "03-01-02-01-01-03-01", "03-01-02-01-01-01-34", "03-01-01-02-01-01-01"]
)
def test_reused_naming_scheme_is_not_a_known_corpus(tmp_path, invalid_stem):
    create_empty_files(tmp_path, "Actor 01/03-01-05-01-01-01-01.wav", "Actor 02/03-01-03-02-02-02-02.wav")
    assert load_corpus(tmp_path).dataset_name == "RAVDESS"
    create_empty_files(tmp_path, f"Actor 01/{invalid_stem}.wav")
    with pytest.raises(EmovoteError, match=f"give no labels.*{invalid_stem}"):
        load_corpus(tmp_path)


def test_banglaser_is_not_ravdess(shared):
    with pytest.raises(EmovoteError, match="give no labels"):
        load_corpus(shared / "banglaser" / "audio")


def test_sentence_column_is_added_to_table_of_known_corpus(tmp_path):
    table = write_text(tmp_path / "t.csv", "file,label\n03a01Fa.wav,x\n08b02Wc.wav,y")
    assert [utterance.columns["sentence"] for utterance in load_corpus(table).utterances] == ["a01", "b02"]
    assert [
        utterance.group
        for utterance in load_corpus(
            write_text(table, "file,label,Transcript\na.wav,x,Hi"), group="sentence"
        ).utterances
    ] == ["Hi"]


@pytest.mark.parametrize("copy_path", ["corpus", "backup/old", "rage/again"])
def test_nested_duplicate_directory_is_skipped(tmp_path, copy_path):
    names = ["joy/1.wav", "joy/2.wav", "rage/1.wav", "rage/2.wav"]
    for name in names:
        write_text(tmp_path / "original" / name, name)
    corpus = shutil.copytree(tmp_path / "original", tmp_path / "corpus")
    shutil.copytree(tmp_path / "original", corpus / copy_path)
    shutil.copytree(corpus / "joy", corpus / "joy - Copy")
    assert list_relative_files(load_corpus(corpus), corpus) == names
    assert "Skipped 6 files in duplicate directories" in load_corpus(corpus).notes[0]
    write_text(corpus / copy_path / "joy/2.wav", "joy/X.wav")
    assert len(load_corpus(corpus).utterances) == 6


def test_table_of_duplicate_directory_is_skipped(tmp_path):
    write_text(tmp_path / "study/wav/a.wav", "a sound")
    write_text(tmp_path / "study/list.csv", "file,label\nwav/a.wav,joy")
    shutil.copytree(tmp_path / "study", tmp_path / "study (1)")
    assert list_relative_files(load_corpus(tmp_path), tmp_path) == ["study/wav/a.wav"]


def test_known_corpus_in_several_formats_is_deduplicated(tmp_path):
    create_empty_files(
        tmp_path, "AudioMP3/1001_DFA_ANG_XX.mp3", "AudioMP3/1001_DFA_SAD_XX.mp3", "AudioWAV/1001_DFA_ANG_XX.wav"
    )
    create_empty_files(tmp_path, "AudioWAV/1001_DFA_SAD_XX.wav")
    assert summarize_corpus(load_corpus(tmp_path)) == [
        ("1001_DFA_ANG_XX.wav", "1001", "anger"),
        ("1001_DFA_SAD_XX.wav", "1001", "sadness"),
    ]


def test_identical_audio_in_two_classes_or_partitions_is_not_deduplicated(tmp_path):
    for name in ("train/joy/1.wav", "train/rage/1.wav", "test/joy/1.wav"):
        write_text(tmp_path / name, "the same")
    assert len(load_corpus(tmp_path).utterances) == 3


def test_unlabeled_audio_is_loaded_on_request(tmp_path):
    create_empty_files(tmp_path, "audio/a.wav", "audio/b.wav")
    corpus = load_corpus(tmp_path, labelled=False)
    assert (summarize_corpus(corpus), corpus.classes, corpus.warnings) == (
        [("a.wav", "", ""), ("b.wav", "", "")],
        [],
        [],
    )
    corpus = load_corpus(write_text(tmp_path / "t.csv", "file,label\na,joy\nb,"), labelled=False)
    assert ([utterance.label for utterance in corpus.utterances], [issue.kind for issue in corpus.warnings]) == (
        ["joy", ""],
        ["unlabelled"],
    )
