"""Parsing of speaker turn formats, and matching of turns to recordings. No model is run."""

import io
import json

import pandas as pd
import parselmouth
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parselmouth.praat import call
from support import synthesize_tone, write_wav

from emovote import EmovoteError
from emovote.audio.segmentation.turns import SpeakerChannel, TimeRangeSet, Turn, merge_turns
from emovote.corpus.inputs import assign_speaker_tracks, list_utterances
from emovote.corpus.records import CorpusOptions

TURNS = [(0.5, 2.0, "Zoë"), (2.25, 4.0, "Bob"), (64.0, 65.5, "Zoë")]
SEGMENTS = [{"start": start, "end": end, "text": " Well.", "speaker": name} for start, end, name in TURNS]


def format_rttm(recording, turns=TURNS, channel=1):
    line = "SPEAKER {} {} {:.3f} {:.3f} <NA> <NA> {} <NA> <NA>\n"
    return "".join(line.format(recording, channel, start, end - start, name) for start, end, name in turns)


def format_lines(template):
    return "".join(template.format(*turn) + "\n" for turn in TURNS)


def write_grid(path, tiers):
    grid = parselmouth.TextGrid(0, 70, ["tier"] * len(tiers))
    for tier_number, (name, intervals) in enumerate(tiers.items(), 1):
        call(grid, "Set tier name", tier_number, name)
        for start, end, text in intervals:
            for time in (start, end):
                call(grid, "Insert boundary", tier_number, time)
            call(
                grid,
                "Set interval text",
                tier_number,
                call(grid, "Get interval at time", tier_number, start + 0.01),
                text,
            )
    grid.save(str(path))
    return path


def read_turns(audio, source, **options):
    utterances = assign_speaker_tracks(list_utterances(audio), turns=source, corpus_options=CorpusOptions(**options))
    return [sorted((start, end, voice.speaker) for start, end, voice, _ in utterance.turns) for utterance in utterances]


@pytest.fixture
def audio(tmp_path):
    return write_wav(tmp_path / "calls" / "my call.wav", synthesize_tone(seconds=70))


AWS_SEGMENTS = [{"start_time": str(start), "end_time": str(end), "speaker_label": name} for start, end, name in TURNS]
CONTENT_BY_FILE_NAME = {
    "pyannote.rttm": format_rttm("my_call"),
    "spaces.rttm": format_rttm("my call.wav"),
    "in-memory.rttm": format_rttm("waveform", channel=0),
    "windows.rttm": "\ufeff" + format_rttm("C:\\calls\\MY_CALL").replace("\n", "\r\n"),
    "nist.rttm": ";; a note\nSPKR-INFO my_call 1 <NA> <NA> <NA> unknown Bob <NA>\n"
    + format_rttm("my_call", [*TURNS, (9, 9, "C")]),
    "scores.rttm": format_rttm("my_call").replace("<NA> <NA>\n", "0.93 0.0\n").replace(" ", "\t"),
    "rttm.txt": format_rttm("my_call"),
    "pyannote.lab": format_lines("{:.3f} {:.3f} {}"),
    "audacity.txt": format_lines("{:.6f}\t{:.6f}\t{}"),
    "whisperx.aud": format_lines("{}\t{}\t[[{}]]Well."),
    "plain.csv": "start,end,speaker\n" + format_lines("{},{},{}"),
    "whisperx.csv": ",segment,label,speaker,start,end\n"
    + format_lines("0,[ 00:00:00.500 --> 00:00:02.000],A,{2},{0},{1}"),
    "excel.csv": "File;Speaker;Start (s);End (s)\n" + format_lines("my call;{2};{0};{1}").replace(".", ","),
    "clock.tsv": "speaker\tbegin\tduration\nZoë\t0:00.5\t1.5\nBob\t0:02.25\t1.75\nZoë\t1:04\t1.5\n",
    "whisperx.json": json.dumps({"segments": SEGMENTS, "word_segments": [], "language": "en"}),
    "list.json": json.dumps(SEGMENTS),
    "lines.jsonl": "".join(json.dumps(segment) + "\n" for segment in SEGMENTS),
    "aws.json": json.dumps({"results": {"speaker_labels": {"speakers": 2, "segments": AWS_SEGMENTS}}}),
    "whisperx.srt": "1\n00:00:00,500 --> 00:00:02,000\n[Zoë]: Well.\n\n2\n00:00:02,250 --> 00:00:04,000\n[Bob]: No.\n\n"
    "3\n00:01:04,000 --> 00:01:05,500\n[Zoë]: Yes.\n",
    "teams.vtt": "WEBVTT\n\n00:00.500 --> 00:02.000\n<v Zoë>Well.</v>\n\n00:02.250 --> 00:04.000 align:start\n"
    "<v Bob>No.</v>\n\n01:04.000 --> 01:05.500\n<v Zoë>Yes.</v>\n",
}


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_all_formats_parse_to_same_turns(audio, tmp_path, name):
    (tmp_path / name).write_bytes(CONTENT_BY_FILE_NAME[name].encode())
    assert read_turns(audio, tmp_path / name) == [TURNS]
    assert read_turns(audio, CONTENT_BY_FILE_NAME[name].encode()) == [TURNS]


def test_turns_from_python_objects(audio):
    for source in (TURNS, iter(TURNS), SEGMENTS, pd.DataFrame(SEGMENTS), io.StringIO(format_rttm("my_call"))):
        assert read_turns(audio, source) == [TURNS]


def test_slightly_negative_start_is_clamped(audio):
    assert read_turns(audio, [(-0.01, 2, "A")]) == [[(0, 2, "A")]]


def test_textgrid_with_tier_per_speaker_or_speaker_tier(audio, tmp_path):
    intervals_by_speaker = {
        name: [(start, end, "hi") for start, end, speaker in TURNS if speaker == name] for name in ("Zoë", "Bob")
    }
    aligner_tiers = {f"{name} - words": [*intervals_by_speaker[name], (30, 31, "sil")] for name in intervals_by_speaker}
    for tiers, options in (
        (intervals_by_speaker | {"words": [(9, 10, "hi")]}, {}),
        (aligner_tiers, {}),
        ({"words": [(9, 10, "hi")], "Speaker": TURNS}, {}),
        ({"wer": TURNS}, {"tier": ["wer"]}),
    ):
        assert read_turns(audio, write_grid(tmp_path / "a.TextGrid", tiers), **options) == [TURNS]
    with pytest.raises(EmovoteError, match="`tier`"):
        read_turns(audio, tmp_path / "a.TextGrid")


def test_segment_is_split_at_word_speaker_changes(audio):
    words = [
        {"word": "So", "start": 1.0, "end": 1.4, "speaker": "A"},
        {"word": "2024"},
        {"word": "yes", "start": 2.0, "end": 2.5, "speaker": "B"},
    ]
    segments = [{"start": 1.0, "end": 2.6, "speaker": "B", "words": words}, {"start": 5, "end": 6}]
    assert read_turns(audio, segments) == [[(1.0, 1.4, "A"), (2.0, 2.6, "B"), (5, 6, "unknown")]]


def test_milliseconds_are_not_parsed_as_seconds(audio, tmp_path):
    segments = [{"start": 1000 * start, "end": 1000 * end, "speaker": name} for start, end, name in TURNS]
    (tmp_path / "a.json").write_text(json.dumps({"utterances": segments}))
    with pytest.raises(EmovoteError, match="`time_unit`"):
        read_turns(audio, tmp_path / "a.json")
    assert read_turns(audio, tmp_path / "a.json", time_unit="ms") == [TURNS]


def test_turn_file_or_directory_matches_directory_of_recordings(audio, tmp_path, caplog):
    for name in ("a/x.wav", "b/x.wav"):
        write_wav(audio.parent / name, synthesize_tone())
    (tmp_path / "all.rttm").write_text(
        format_rttm("b/x", TURNS[:1]) + format_rttm("my_call") + format_rttm("gone"), "utf-8"
    )
    assert read_turns(audio.parent, tmp_path / "all.rttm") == [[], TURNS[:1], TURNS]
    assert "were not used, since no input recording has such a name: gone" in caplog.text
    (audio.parent / "my call.json").write_text(CONTENT_BY_FILE_NAME["whisperx.json"])
    (audio.parent / "my call.tsv").write_text("start\tend\ttext\n500\t2000\tWell.\n")
    assert read_turns(audio.parent, audio.parent) == [[], [], TURNS]
    with pytest.raises(EmovoteError, match="but the recordings are"):
        read_turns(audio.parent / "a", audio.parent)
    (tmp_path / "all.rttm").write_text(format_rttm("x"), "utf-8")
    with pytest.raises(EmovoteError, match="match both"):
        read_turns(audio.parent, tmp_path / "all.rttm")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.rttm", format_rttm("other"), "its turns are for other, but the recordings are my call.wav"),
        ("a.rttm", "", "contains no speaker turns"),
        ("a.rttm", format_rttm("my_call") + "SPEAKER my_call 1 3.0\n", "line 4: expected SPEAKER"),
        ("a.rttm", format_rttm("my_call", [(3, 2, "A")]), "line 1: expected SPEAKER"),
        ("a.csv", "start,end,text\n1,2,hi\n", "has no speaker labels"),
        ("a.json", '{"segments": [{"start": 1, "end": 2, "text": "hi"}]}', "has no speaker labels"),
        ("a.json", '{"segments": [{"start": 1,', "not valid JSON"),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nhi\n", "has no speaker labels"),
        ("a.csv", "start,speaker\n1,A\n", "row 2: a turn needs a start, and an end"),
        ("a.csv", "start,end,speaker\n2,1,A\n", "row 2: it ends at 1 s"),
        ("a.txt", "1.0\t2.0\tI never said any such thing.\n", "has no speaker labels"),
        (
            "a.lab",
            "".join(f"{index} {index + 1} s{index}\n" for index in range(201)),
            "more speakers than the limit of 200",
        ),
        ("a.doc", "Dear all", "not a file of speaker turns"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_turns_raise_with_file_and_cause(audio, tmp_path, name, text, message):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(EmovoteError, match=message) as error_info:
        read_turns(audio, tmp_path / name)
    assert name in str(error_info.value)


def test_all_ami_turns_match_their_meetings(shared):
    directory = shared / "ordinary" / "ami"
    by_meeting = read_turns(directory, directory / "turns.rttm")
    assert sum(map(len, by_meeting)) == len((directory / "turns.rttm").read_text().splitlines())
    assert by_meeting[0][0] == (1.44, 13.312, "MEE009")


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 8), st.sampled_from("AB")), max_size=8))
def test_merging_turns_preserves_speech_and_excludes_other_speakers(turn_specs):
    turns = [Turn(start, start + length, SpeakerChannel(None, name)) for start, length, name in turn_specs]
    merged_turns = merge_turns(turns, pause=3)

    def list_seconds(candidate_turns, name):
        return [
            second for turn in candidate_turns if turn.voice.speaker == name for second in range(turn.start, turn.end)
        ]

    for name, other_name in ("AB", "BA"):
        before, after = set(list_seconds(turns, name)), list_seconds(merged_turns, name)
        assert len(after) == len(set(after))
        assert before <= set(after)
        assert not (set(after) - before) & set(list_seconds(turns, other_name))
        coverage = TimeRangeSet((turn.start, turn.end) for turn in turns if turn.voice.speaker == name)
        assert coverage.measure_overlap(10, 30) == len(before & set(range(10, 30)))
