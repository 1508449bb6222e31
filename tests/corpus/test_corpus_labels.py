"""Labels, partitions and corpus.toml files."""

from pathlib import Path

import pytest
from support.corpus import create_empty_files, load_corpus, summarize_corpus, write_json_lines, write_text

from emovote import EmovoteError
from emovote.api.arguments import read_corpora


def write_column_table(path, cells, column="label"):
    rows = [f'{index}.wav,"{cell}"' + ("" if column == "label" else ",joy") for index, cell in enumerate(cells)]
    return write_text(path, "\n".join([f"file,{column}" + ("" if column == "label" else ",label"), *rows]))


def list_folds(corpus):
    return [utterance.fold for utterance in corpus.utterances]


def test_equal_numbers_are_one_class_and_numeric_labels_add_a_note(tmp_path):
    table = write_column_table(tmp_path / "t.csv", ["4", "4.0", "04", "3.5", "3,50", "-1.0", "10"])
    corpus = load_corpus(table)
    assert [utterance.label for utterance in corpus.utterances] == ["4", "4", "4", "3.5", "3.5", "-1", "10"]
    assert "(-1, 3.5, 4, 10) and look like ratings" in corpus.notes[-1]
    assert load_corpus(table, classes="4.0,low", merge={"3.50": "low"}).classes == ["4", "low"]


@pytest.mark.parametrize(
    "cell", ["joy;fear", "joy, fear", "joy|awe", "Joy/fear", "joy+fear", "joy and fear", "joy_fear", "['joy', 'fear']"]
)
def test_multilabel_cell_is_excluded(tmp_path, cell):
    corpus = load_corpus(
        write_column_table(tmp_path / "t.csv", ["joy", "['fear']", "fear;fear", "pleasant surprise", cell])
    )
    assert corpus.classes == ["fear", "joy", "pleasant surprise"]
    assert [issue.kind for issue in corpus.excluded] == ["several labels"]
    assert "1 row with several labels" in corpus.notes[-1]


def test_several_labels_can_be_merged_and_a_compound_name_is_a_class(tmp_path):
    table = write_column_table(tmp_path / "t.csv", ["joy", "joy;fear", "joy;fear", "joy;awe", "anxiety/dread"])
    with pytest.raises(EmovoteError, match=r"joy;fear \(2\), joy;awe \(1\)"):
        load_corpus(table)
    corpus = load_corpus(table, merge={"joy;fear": "joy"}, drop="joy;awe")
    assert [utterance.label for utterance in corpus.utterances] == ["joy", "joy", "joy", "anxiety/dread"]
    assert "joy;awe (1)" in corpus.notes[-2]
    assert "anxiety/dread" in corpus.notes[-1]


def test_corpora_share_one_spelling_of_an_emotion(tmp_path):
    first = write_column_table(tmp_path / "a.csv", ["Angry", "surprised", "sad", "joy", "Calm"])
    second = write_column_table(tmp_path / "b.csv", ["anger", "surprise", "sad", "happiness", "calm"])
    first_corpus, second_corpus = read_corpora([first, second], {}, Path())
    assert set(first_corpus.classes) & set(second_corpus.classes) == {"anger", "surprise", "sad", "calm"}
    assert "Angry as anger, surprised as surprise" in first_corpus.notes[-1]
    assert [corpus.classes for corpus in read_corpora([first, second], {"classes": "angry,sad"}, Path())] == [
        ["anger", "sad"]
    ] * 2
    assert load_corpus(first).classes == ["Angry", "Calm", "joy", "sad", "surprised"]


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("fold", ["train", "dev", "test"], ["train", "dev", "test"]),
        ("Split_Set", ["Train", "Development", "Test1", "Test2"], ["train", "dev", "test", "test"]),
        ("split", ["training", "val", "eval"], ["train", "dev", "test"]),
        ("set", ["train", "eval", "test"], ["train", "dev", "test"]),
        ("partition", ["TRAIN", "validation"], ["train", "dev"]),
        ("split", ["", "test"], ["train", "test"]),
        ("split", ["train", "unused", "", "test"], ["train", "test"]),
    ],
)
def test_partitions_are_read_from_a_column(tmp_path, column, cells, expected):
    corpus = load_corpus(write_column_table(tmp_path / "t.csv", cells, column))
    assert (list_folds(corpus), corpus.has_partitions) == (expected, True)
    assert len(corpus.excluded) == len(cells) - len(expected)


def test_unknown_train_partition_name_is_rejected(tmp_path):
    with pytest.raises(EmovoteError, match="'learn' is not train, dev or test"):
        load_corpus(write_column_table(tmp_path / "t.csv", ["learn", "test"], "split"))


def test_spreadsheet_errors_and_fullwidth_letters_add_no_classes(tmp_path):
    corpus = load_corpus(write_column_table(tmp_path / "t.csv", ["joy", "\uff4a\uff4f\uff59", "#N/A", "#REF!", "NA"]))
    assert [utterance.label for utterance in corpus.utterances] == ["joy", "joy", "NA"]


def test_numbered_folds_and_other_sets_are_not_partitions(tmp_path):
    corpus = load_corpus(write_column_table(tmp_path / "t.csv", ["1", "2"], "fold"))
    assert (list_folds(corpus), corpus.has_partitions) == (["1", "2"], False)
    assert list_folds(load_corpus(write_column_table(tmp_path / "t.csv", ["acted", "natural"], "set"))) == ["", ""]
    with pytest.raises(EmovoteError, match="'fold' and 'split'"):
        load_corpus(write_text(tmp_path / "t.csv", "file,label,fold,split\na.wav,x,train,test\nb.wav,x,test,train"))


@pytest.mark.parametrize("layout", ["{part}/{label}/x.wav", "{label}/{part}/x.wav", "data/{part}_set/{label}/x.wav"])
def test_partition_directories_are_never_classes(tmp_path, layout):
    expected = {}
    for partition, fold in {"train": "train", "valid": "dev", "Test": "test"}.items():
        for label in ("joy", "rage"):
            name = layout.format(part=partition, label=label)
            expected[str(create_empty_files(tmp_path, name) / name)] = (label, fold)
    assert {
        utterance.file: (utterance.label, utterance.fold) for utterance in load_corpus(tmp_path).utterances
    } == expected
    write_text(
        tmp_path / "t.csv", "\n".join(["file,label", *(f"{file},{label}" for file, (label, _) in expected.items())])
    )
    assert {
        utterance.file: (utterance.label, utterance.fold) for utterance in load_corpus(tmp_path / "t.csv").utterances
    } == expected


def test_partitions_without_classes_give_no_labels(tmp_path):
    create_empty_files(tmp_path, "train/joy_1.wav", "test/rage_2.wav")
    with pytest.raises(EmovoteError, match="give no labels"):
        load_corpus(tmp_path)
    with pytest.raises(EmovoteError, match="partitions of a corpus, not classes"):
        load_corpus(tmp_path, pattern="{label}/*")
    assert list_folds(load_corpus(tmp_path, pattern="{label}_*")) == ["test", "train"]


def test_partitioned_public_dataset_keeps_its_labels(tmp_path):
    corpus = load_corpus(create_empty_files(tmp_path, "train/03a01Fa.wav", "train/03a01Wa.wav", "test/03a01Ta.wav"))
    assert [(utterance.label, utterance.fold) for utterance in corpus.utterances] == [
        ("sadness", "test"),
        ("happiness", "train"),
        ("anger", "train"),
    ]


def test_directories_above_the_corpus_root_are_ignored(tmp_path):
    corpus = create_empty_files(tmp_path / "test" / "corpus", "joy/1.wav", "rage/2.wav")
    assert list_folds(load_corpus(corpus)) == ["", ""]
    with pytest.raises(EmovoteError, match="no file fits"):
        load_corpus(corpus, pattern="{speaker}/{label}/*")


def test_one_table_per_partition(tmp_path):
    create_empty_files(tmp_path, "audio/train/1.wav", "audio/test/1.wav")
    write_json_lines(tmp_path / "train_manifest.json", [{"audio_filepath": "1.wav", "label": "joy"}])
    write_text(tmp_path / "test.csv", "file,label\n1.wav,rage")
    assert [(utterance.id, utterance.label, utterance.fold) for utterance in load_corpus(tmp_path).utterances] == [
        ("test/1.wav", "rage", "test"),
        ("train/1.wav", "joy", "train"),
    ]


def test_kaldi_directories_are_partitions(tmp_path):
    for partition in ("train", "eval"):
        write_text(
            create_empty_files(tmp_path, f"wav/{partition}.wav") / "data" / partition / "wav.scp",
            f"u wav/{partition}.wav",
        )
        write_text(tmp_path / "data" / partition / "utt2emo", "u joy")
    assert [(utterance.id, utterance.fold) for utterance in load_corpus(tmp_path / "data").utterances] == [
        ("eval.wav", "test"),
        ("train.wav", "train"),
    ]


def test_config_files_give_each_corpus_its_own_options(tmp_path):
    create_empty_files(tmp_path, "one/07_A.wav", "one/08_S.wav", "one/old/09_A.wav", "sounds/x.wav")
    write_text(
        tmp_path / "one/corpus.toml", 'pattern = "{speaker}_{label}"\nexclude = ["old"]\nmap = {A = "angry", S = "sad"}'
    )
    write_text(tmp_path / "lists/t.csv", "clip,who,mood,energy\nx,p,anger,high")
    second = write_text(
        tmp_path / "two.toml", 'source = "lists/t.csv"\naudio = "sounds"\nfile-column = "clip"\nlabel = "mood"'
    )
    one, two = read_corpora([tmp_path / "one", second], {}, Path())
    assert summarize_corpus(one) == [("07_A.wav", "07", "anger"), ("08_S.wav", "08", "sad")]
    assert (one.name, two.name, summarize_corpus(two)) == ("one", "two", [("x.wav", "", "anger")])
    assert set(two.sources) == {second, tmp_path / "lists/t.csv"}
    assert load_corpus(second, label="energy").classes == ["high"]
    plain = write_text(tmp_path / "plain.csv", "file,feeling\na.wav,fear")
    assert [corpus.classes for corpus in read_corpora([plain, second], {"label": "feeling"}, Path())] == [
        ["fear"],
        ["anger"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labl = 'x'", "Did you mean 'label'"),
        ("label = 3", "must be text"),
        ("map = 'a=b'", "a table"),
        ("label =", ""),
    ],
)
def test_invalid_config_file_is_named_in_the_error(tmp_path, text, message):
    with pytest.raises(EmovoteError, match=f"corpus.toml: .*{message}"):
        load_corpus(write_text(tmp_path / "corpus.toml", text))
