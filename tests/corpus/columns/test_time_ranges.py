"""Columns that select audio (times, channels and tracks) are parsed or rejected, never ignored."""

import pytest
from support.corpus import list_time_ranges, load_corpus, write_json_lines, write_recording, write_text

from emovote import EmovoteError
from emovote.corpus.inputs import list_utterances

TIME_RANGES = [(0.5, 2.0), (2.25, 4.0), (4.0, 5.5)]


def format_timestamp(seconds):
    return f"00:00:{seconds:06.3f}"


def write_segment_table(directory, header, format_cells, channels=1):
    """Write a table of three segments of one 8 kHz recording. `format_cells(start, end)` returns a row's time cells."""
    write_recording(directory / "talk.wav", channels=channels)
    rows = [f"talk.wav\tjoy\t{format_cells(start, end)}" for start, end in TIME_RANGES]
    return write_text(directory / "t.tsv", "\n".join([f"file\tlabel\t{header}", *rows]).replace("|", "\t"))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start|stop", lambda start, end: f"{start}|{end}"),
        ("Onset|Offset", lambda start, end: f"{start}|{end}"),
        ("tmin|tmax", lambda start, end: f"{start}|{end}"),
        ("from|to", lambda start, end: f"{start}|{end}"),
        ("segment_start_sec|segment_end_sec", lambda start, end: f"{start}|{end}"),
        ("offset|duration", lambda start, end: f"{start}|{end - start}"),
        ("begin|length", lambda start, end: f"{start}|{end - start}"),
        ("start|end|duration", lambda start, end: f"{start}|{end}|6.0"),
        (
            "StartTime|EndTime",
            lambda start, end: f"{format_timestamp(start)}|{format_timestamp(end)}".replace(".", ","),
        ),
        ("start_ms|end_ms", lambda start, end: f"{start * 1000:.0f}|{end * 1000:.0f}"),
        ("Start (ms)|Duration (ms)", lambda start, end: f"{start * 1000:,.0f}|{(end - start) * 1000:,.0f}"),
        ("start|end", lambda start, end: f"{start * 1000:.0f} ms|{end} s"),
        ("start_sample|end_sample", lambda start, end: f"{start * 8000:.0f}|{end * 8000:.0f}"),
        ("start_sample|num_samples|sample_rate", lambda start, end: f"{start * 44100}|{(end - start) * 44100}|44100"),
        ("Begin Time - msec|End Time - msec", lambda start, end: f"{start * 1000:.0f}|{end * 1000:.0f}"),
        (
            "Begin Time - hh:mm:ss.ms|Begin Time - ss.msec|Begin Time - PAL|End Time - ss.msec|Duration - msec",
            lambda start, end: f"{format_timestamp(start)}|{start}|00:00:01:12|{end}|{(end - start) * 1000:.0f}",
        ),
        ("start|end|start_frame|start_date|from", lambda start, end: f"{start}|{end}|{start * 25}|2024-05-01|Anna"),
    ],
)
def test_conventional_time_columns_and_units_are_parsed(tmp_path, header, cells):
    table = write_segment_table(tmp_path, header, cells)
    assert list_time_ranges(load_corpus(table)) == TIME_RANGES
    assert [(utterance.start, utterance.end) for utterance in list_utterances(table)] == TIME_RANGES


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        (
            "start|end",
            lambda start, end: f"{start * 1000:.0f}|{end * 1000:.0f}",
            "unit of the column 'end'.*`time_unit`",
        ),
        (
            "offset|duration",
            lambda start, end: f"{start * 8000:.0f}|{(end - start) * 8000:.0f}",
            "unit of the column 'duration'",
        ),
        (
            "start_frame|end_frame",
            lambda start, end: f"{start * 100:.0f}|{end * 100:.0f}",
            "unit of the column 'start_frame'",
        ),
        ("start_ms|end", lambda start, end: f"{start * 1000:.0f}|{end}", "unit of the column 'end'"),
        ("word_start|word_end", lambda start, end: f"{start}|{end}", "'word_start' may be the start time"),
        ("WordStart|WordEnd", lambda start, end: f"{start}|{end}", "'wordstart' may be the start time"),
        ("start|end_of_turn", lambda start, end: f"{start}|{end}", "'end_of_turn' may be the end time"),
        ("start|offset", lambda start, end: f"{start}|{end}", "'start' and 'offset' both look like the start"),
        ("Anfang|Ende", lambda start, end: f"{start}|{end}", "'anfang' and 'ende'"),
        ("start|bis", lambda start, end: f"{start}|{end}", "'start' and 'bis'"),
        ("timestamp", lambda start, end: f"{start}", "'timestamp'"),
        ("duration", lambda start, end: f"{end - start}", "'duration' is 1.5 s, but .* is longer"),
    ],
)
def test_ambiguous_time_column_is_rejected_by_name(tmp_path, header, cells, message):
    table = write_segment_table(tmp_path, header, cells)
    for read in (load_corpus, list_utterances):
        with pytest.raises(EmovoteError, match=message):
            read(table)


def test_time_unit_and_ignore_columns_resolve_an_ambiguity(tmp_path):
    table = write_segment_table(tmp_path, "start|end", lambda start, end: f"{start * 1000:.0f}|{end * 1000:.0f}")
    assert list_time_ranges(load_corpus(table, time_unit="ms")) == TIME_RANGES
    assert list_time_ranges(load_corpus(table, ignore_columns=["Start", "end"])) == [(None, None)]
    with pytest.raises(EmovoteError, match="must be s, ms or samples"):
        load_corpus(table, time_unit="hours")


def test_long_segments_with_integer_times_are_in_seconds(tmp_path):
    write_recording(tmp_path / "talk.wav", seconds=150)
    assert list_time_ranges(
        load_corpus(write_text(tmp_path / "t.csv", "file,label,start,end\ntalk.wav,a,0,70\ntalk.wav,b,70,150"))
    ) == [
        (0, 70),
        (70, 150),
    ]


def test_duration_without_start_truncates_only_in_nemo_manifests(tmp_path):
    write_recording(tmp_path / "a.wav", seconds=2.9)
    write_recording(tmp_path / "b.wav", seconds=6)
    assert (
        list_time_ranges(load_corpus(write_text(tmp_path / "t.csv", "file,label,duration\na.wav,x,2\nb.wav,y,6.0")))
        == [(None, None)] * 2
    )
    entries = [{"audio_filepath": name, "duration": 2.9, "label": "x"} for name in ("a.wav", "b.wav")]
    assert list_time_ranges(load_corpus(write_json_lines(tmp_path / "m.json", entries))) == [(0, 2.9)] * 2


def test_speechbrain_counts_samples_at_the_files_rate(tmp_path):
    write_recording(tmp_path / "talk.wav")
    rows = [
        f"u{start},6.0,$data_root/talk.wav,{start * 8000:.0f},{end * 8000:.0f},s1,joy" for start, end in TIME_RANGES
    ]
    assert (
        list_time_ranges(
            load_corpus(write_text(tmp_path / "t.csv", "\n".join(["ID,duration,wav,start,stop,spk_id,emo", *rows])))
        )
        == TIME_RANGES
    )


def load_channel_table(directory, header, cells, channels=2, **options):
    write_recording(directory / "call.wav", channels=channels)
    rows = [f"call.wav,joy,{cell}" for cell in cells]
    return load_corpus(
        write_text(directory / "t.csv", "\n".join([f"file,label,{header}", *rows])), **options
    ).utterances


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("channel", ["1", "2", ""], [1, 2, None]),
        ("Channel", ["0", "1"], [1, 2]),
        ("chan", ["2.0"], [2]),
        ("channel_id", ["Left", "R", "both"], [1, 2, None]),
        ("ch", ["A", "B"], [1, 2]),
        ("channel_selector", ["1"], [2]),
        ("channels", ["2"], [None]),
        ("channel_count", ["2"], [None]),
    ],
)
def test_channels_are_numbered_from_one_and_have_distinct_ids(tmp_path, header, cells, expected):
    utterances = load_channel_table(tmp_path, header, cells)
    assert [utterance.channel for utterance in utterances] == expected
    assert len({utterance.id for utterance in utterances}) == len(cells)


@pytest.mark.parametrize(
    ("header", "cells"), [("channel", ["agent", "caller"]), ("channel_index", ["1"]), ("speaker_channel", ["1", "2"])]
)
def test_ambiguous_channel_column_is_rejected_by_name(tmp_path, header, cells):
    with pytest.raises(EmovoteError, match=f"the column '{header}' may select"):
        load_channel_table(tmp_path, header, cells)


def test_transmission_channel_first_channel_and_track_columns(tmp_path):
    assert load_channel_table(tmp_path, "channel", ["phone"], channels=1)[0].channel is None
    assert load_channel_table(tmp_path, "channel", ["1"], first_channel=0)[0].channel == 2
    assert [(utterance.id, utterance.track) for utterance in load_channel_table(tmp_path, "track", ["1", "2"])] == [
        ("call.wav#track1", 1),
        ("call.wav#track2", 2),
    ]


def test_kaldi_fifth_field_is_a_zero_based_channel(tmp_path):
    write_recording(tmp_path / "call.wav", channels=2)
    write_text(tmp_path / "wav.scp", "r call.wav\n")
    write_text(tmp_path / "segments", "u1 r 0 1.5 1\nu2 r 2 3\n")
    write_text(tmp_path / "utt2emo", "u1 joy\nu2 rage\n")
    write_text(tmp_path / "text", "u1 good morning\n")
    first, second = load_corpus(tmp_path).utterances
    assert (first.channel, second.channel, first.columns["sentence"]) == (2, None, "good morning")
