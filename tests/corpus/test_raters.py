"""Tables with several raters give one utterance per recording."""

import json
import math

import pandas
import pytest
from support import write_table
from support.corpus import create_empty_files, list_time_ranges, load_corpus, summarize_corpus, write_text

import emovote
from emovote import EmovoteError

VOTES = {"a.wav": ["joy", "joy", "fear"], "b.wav": ["sad", "fear", "fear"], "c.wav": ["joy", "sad", "fear"]}
EXPECTED = [("a.wav", "s1", "joy"), ("b.wav", "s1", "fear")]


def build_rater_rows(rater_column="rater", votes=VOTES):
    return [
        {"file": file, "speaker": "s1", "emotion": label} | ({rater_column: f"r{index}"} if rater_column else {})
        for file, labels in votes.items()
        for index, label in enumerate(labels)
    ]


def build_rater_columns():
    return [{"file": file, "speaker": "s1", **dict(zip("ABC", labels, strict=True))} for file, labels in VOTES.items()]


def build_vote_counts():
    return [
        {"file": file, "speaker": "s1", "votes_total": 3}
        | {f"votes_{label}": labels.count(label) or "" for label in ("joy", "sad", "fear")}
        for file, labels in VOTES.items()
    ]


def list_vote_labels(utterance):
    return sorted(vote.label for vote in utterance.votes for _ in range(int(vote.count)))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (build_rater_rows(), {}),
        (build_rater_rows("WorkerId"), {}),
        (build_rater_rows("participant"), {"rater": "Participant"}),
        (build_rater_rows(None), {}),
        (build_rater_columns(), {"label": "A, B,C"}),
        (build_rater_columns(), {"label": ["A", "B", "C"]}),
        (build_vote_counts(), {}),
        ([row | {"emotion": "intended"} for row in build_vote_counts()], {"label": "votes"}),
    ],
)
def test_every_layout_gives_the_majority_and_counts_ties(tmp_path, rows, options):
    table = write_table(create_empty_files(tmp_path, *VOTES) / "t.csv", rows)
    frame = pandas.DataFrame(rows)
    for source in (table, tmp_path, frame):
        corpus = load_corpus(source, **options)
        assert summarize_corpus(corpus) == EXPECTED
        assert [issue.kind for issue in corpus.excluded] == ["tied votes"]
        assert "1 utterance of 3 with tied votes" in corpus.notes[-1]
        assert list(map(list_vote_labels, [*corpus.utterances, *corpus.tied])) == list(map(sorted, VOTES.values()))
    assert [utterance.label for utterance in load_corpus(table, merge={"sad": "fear"}, **options).utterances] == [
        "joy",
        "fear",
        "fear",
    ]
    assert summarize_corpus(load_corpus(table, drop="joy,sad", **options)) == EXPECTED[1:]
    assert [utterance.label for utterance in load_corpus(table, labelled=False, **options).utterances] == [
        "joy",
        "fear",
        "",
    ]


@pytest.mark.parametrize("rater_column", ["rater", None])
def test_spellings_of_one_emotion_are_one_vote_label(tmp_path, rater_column):
    votes = {"a.wav": ["angry", "Anger", "sad"], "b.wav": ["ANG", "sad", "sadness"], "c.wav": ["joy", "happy", "sad"]}
    table = write_table(tmp_path / "t.csv", build_rater_rows(rater_column, votes))
    corpus = load_corpus(table)
    assert summarize_corpus(corpus) == [("a.wav", "s1", "Anger"), ("b.wav", "s1", "sadness")]
    assert [utterance.id for utterance in corpus.tied] == ["c.wav"]
    assert any("angry as Anger" in note for note in corpus.notes)
    assert load_corpus(table, classes="angry").classes == ["Anger"]
    assert load_corpus(table, merge={"angry": "rage"}).classes == ["sadness"]
    assert load_corpus(write_text(tmp_path / "corpus.toml", 'source = "t.csv"\nclasses = ["anger"]')).classes == [
        "Anger"
    ]


def test_spellings_stay_separate_classes_without_raters(tmp_path):
    corpus = load_corpus(write_text(tmp_path / "t.csv", "file,label\na.wav,anger\nb.wav,angry"))
    assert corpus.classes == ["anger", "angry"]
    assert "`merge={'angry': 'anger'}`" in corpus.notes[-1]


def test_a_label_column_has_priority_over_vote_counts(tmp_path):
    table = write_table(tmp_path / "t.csv", [row | {"emotion": "sad"} for row in build_vote_counts()])
    corpus = load_corpus(table, merge={"fear": "joy"})
    assert [utterance.label for utterance in corpus.utterances] == ["sad"] * 3
    assert '`label="votes"`' in corpus.notes[-1]


def test_missing_and_repeated_votes_do_not_count(tmp_path):
    rows = build_rater_rows(votes={"a.wav": ["N/A", "N/A", "Joy"], "b.wav": ["sad", "joy ", "joy"], "c.wav": ["?"]})
    corpus = load_corpus(write_table(tmp_path / "t.csv", [*rows, rows[3], rows[3]]))
    assert [utterance.label for utterance in corpus.utterances] == ["joy", "joy"]
    assert [issue.kind for issue in corpus.excluded] == ["unlabelled", "listed twice", "listed twice"]
    assert [vote.rater for vote in corpus.utterances[1].votes] == ["r0", "r1", "r2"]


def test_numeric_columns_of_a_rating_task_are_not_times(tmp_path):
    rows = [row | {"annotation_id": n, "lead_time": 20.5 + n} for n, row in enumerate(build_rater_rows("annotator"))]
    assert summarize_corpus(load_corpus(write_table(tmp_path / "t.csv", rows))) == EXPECTED


def test_ratings_are_averaged_over_the_raters_who_gave_one(tmp_path):
    table = write_text(
        tmp_path / "t.csv", "file,rater,arousal,valence\na.wav,x,1,NA\na.wav,y,1,\na.wav,z,4,\nb.wav,x,2,5"
    )
    first, second = load_corpus(table, target="arousal,valence").utterances
    assert (first.ratings["arousal"], second.ratings) == (2, {"arousal": 2, "valence": 5})
    assert math.isnan(first.ratings["valence"])
    write_text(create_empty_files(tmp_path, "a.wav", "b.wav") / "t.csv", "file,x,y,z\na.wav,1,1,4\nb.wav,2,-,5")
    corpus = load_corpus(tmp_path, target="arousal", label="x,y,z")
    assert [utterance.ratings for utterance in corpus.utterances] == [{"arousal": 2}, {"arousal": 3.5}]
    assert [vote.rater for vote in corpus.utterances[1].votes] == ["x", "z"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (build_rater_rows("speaker"), {}, "different speakers .*`rater`"),
        (build_rater_rows(), {"rater": "ratr"}, "Did you mean 'rater'"),
        (build_rater_columns(), {"label": "A,D"}, "Unknown column 'D'"),
        (build_rater_columns(), {"label": "A,a"}, "twice"),
        (build_rater_columns(), {}, '`label="A,B,C"`'),
        (build_rater_columns()[2:], {"label": "A,B,C"}, "1 utterance of 1 with tied votes"),
        ([row | {"votes_joy": -1} for row in build_vote_counts()], {}, "row 2: its votes_joy is -1"),
        ([row | {"fold": row["rater"]} for row in build_rater_rows()], {}, "different folds"),
    ],
)
def test_invalid_rater_tables_are_rejected(tmp_path, rows, options, message):
    with pytest.raises(EmovoteError, match=message):
        load_corpus(write_table(tmp_path / "t.csv", rows), **options)


def test_overlapping_windows_with_their_own_raters_stay_separate(tmp_path):
    rows = [
        {"file": "a.wav", "start": start, "end": start + 4, "rater": f"{start}{name}", "label": label}
        for start, label in enumerate(["joy", "sad"])
        for name in "xy"
    ]
    assert list_time_ranges(load_corpus(write_table(tmp_path / "t.csv", rows))) == [(0, 4), (1, 5)]


def test_overlapping_regions_of_two_speakers_stay_separate(tmp_path):
    table = write_text(tmp_path / "t.csv", "file,start,end,speaker,rater,label\na.wav,0,4,p,x,joy\na.wav,1,4,q,y,sad")
    assert list_time_ranges(load_corpus(table)) == [(0, 4), (1, 4)]
    assert [utterance.group for utterance in load_corpus(table, group="rater").utterances] == ["x", "y"]


def test_rating_column_is_independent_of_vote_counts(tmp_path):
    table = write_table(tmp_path / "t.csv", [row | {"annotator": "x", "arousal": 2} for row in build_vote_counts()])
    assert [utterance.ratings for utterance in load_corpus(table, target="arousal").utterances] == [{"arousal": 2}] * 3


def test_label_studio_regions_of_different_annotators_are_matched(tmp_path):
    regions_by_user = {
        1: [(0.4, 2.0, "joy"), (3, 5, "sad")],
        2: [(0.5, 2.1, "fear"), (3.2, 5.1, "joy"), (7, 8, "sad")],
        3: [(0.6, 2.2, "fear")],
    }
    annotations = [
        {
            "completed_by": {"id": user},
            "result": [
                {"from_name": "label", "value": {"start": start, "end": end, "channel": 0, "labels": [label]}}
                for start, end, label in regions
            ],
        }
        for user, regions in regions_by_user.items()
    ]
    corpus = load_corpus(
        write_text(tmp_path / "t.json", json.dumps([{"data": {"audio": "a.wav"}, "annotations": annotations}]))
    )
    assert [(utterance.start, utterance.end, utterance.label) for utterance in corpus.utterances] == [
        (0.5, 2.1, "fear"),
        (7, 8, "sad"),
    ]
    assert [vote.rater for vote in corpus.utterances[0].votes] == ["1", "2", "3"]
    assert len(corpus.tied) == 1


def test_label_studio_taxonomies_and_ratings_in_every_export(tmp_path):
    tasks, flat_rows = [], []
    for file, labels in VOTES.items():
        annotations = []
        for user, label in enumerate(labels):
            values = {"emotion": {"taxonomy": [["any"], ["any", label]]}, "arousal": {"rating": user**2}}
            results = [{"from_name": name, "value": value} for name, value in values.items()]
            annotations.append({"completed_by": user, "result": results})
            flat_rows.append({"audio": file, "speaker": "s1", "annotator": user} | {n: [v] for n, v in values.items()})
        tasks.append({"data": {"audio": file, "speaker": "s1"}, "annotations": annotations})
    csv_rows = [row | {name: json.dumps(row[name]) for name in ("emotion", "arousal")} for row in flat_rows]
    for export in (
        write_text(tmp_path / "full.json", json.dumps(tasks)),
        write_text(tmp_path / "min.json", json.dumps(flat_rows)),
        write_table(tmp_path / "export.csv", csv_rows),
    ):
        assert summarize_corpus(load_corpus(export)) == EXPECTED
        assert [utterance.ratings["arousal"] for utterance in load_corpus(export, target="arousal").utterances] == [
            5 / 3
        ] * 3


def test_a_per_rater_table_is_checked_and_evaluated_once_per_recording(rows, tmp_path):
    """The layout of Dusha, on synthetic speech. On every second recording, the first rater disagrees."""
    table = write_table(
        tmp_path / "ratings.csv",
        [
            {
                "audio_path": row["file"],
                "annotator_emo": "other" if rater == 0 and index % 2 else row["emotion"],
                "golden_emo": "",
                "annotator_id": f"rater{rater}",
                "source_id": row["speaker"],
            }
            for index, row in enumerate(rows)
            for rater in range(3)
        ],
    )
    options = {"label": "annotator_emo", "speaker": "source_id", "jobs": 1}
    run = emovote.evaluate(table, config="quick", **options)
    assert [(utterance.file, utterance.label) for utterance in run.utterances] == [
        (row["file"], row["emotion"]) for row in rows
    ]
    assert emovote.check(table, **options).utterances == len(rows)


def test_cremad_votes_give_the_plurality_that_pandas_finds(shared):
    table = shared / "cremad_votes" / "table.csv"
    counts = pandas.read_csv(table).filter(like="votes_")
    has_majority = counts.eq(counts.max(axis=1), axis=0).sum(axis=1) == 1
    corpus = load_corpus(table)
    assert [f"votes_{utterance.label}" for utterance in corpus.utterances] == counts[has_majority].idxmax(
        axis=1
    ).tolist()
    assert len(corpus.tied) == (~has_majority).sum() > 0
