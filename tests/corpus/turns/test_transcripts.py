"""Transcripts in the formats of transcription services, and turns that do not describe their recording.

The documents follow each service's API reference, including its other timed lists and incomplete entries.
All audio is synthetic.
"""

import json
from itertools import pairwise

import numpy as np
import pytest
from scipy.io import wavfile
from support import RATE, synthesize_tone, write_table, write_wav

import emovote
from emovote import EmovoteError
from emovote.audio.segmentation.turns import merge_turns
from emovote.corpus.inputs import assign_speaker_tracks, list_utterances
from emovote.corpus.records import CorpusOptions

RECORDING_SECONDS = 12
# Start, end, speaker index and text.
SCRIPT = [(0.0, 2.0, 0, "good morning"), (2.5, 4.5, 1, "my card broke"), (6.0, 9.0, 0, "sorry about that sir")]


def list_words(script=SCRIPT):
    """Return adjacent words that cover each turn, in the form of the script."""
    words = []
    for start, end, speaker_index, text in script:
        boundaries = pairwise(np.linspace(start, end, len(text.split()) + 1).round(3).tolist())
        words += [(*times, speaker_index, word) for times, word in zip(boundaries, text.split(), strict=True)]
    return words


def select_speaker(entries, speaker_index):
    return [entry for entry in entries if entry[2] == speaker_index]


def format_timestamp(seconds, separator="."):
    return f"00:{int(seconds // 60):02d}:{seconds % 60:06.3f}".replace(".", separator)


def convert_to_ms(seconds):
    return round(1000 * seconds)


def build_amazon_items(words, get_labels):
    items = [
        {"type": "pronunciation", "alternatives": [{"confidence": "0.99", "content": text}]}
        | {"start_time": str(start), "end_time": str(end)}
        | get_labels(index)
        for start, end, index, text in words
    ]
    items.insert(1, {"type": "punctuation", "alternatives": [{"confidence": "0.0", "content": ","}]} | get_labels(0))
    return items


def build_amazon_speakers(script=SCRIPT, *, is_current=True):
    def build_entry(start, end, index, _):
        return {"start_time": str(start), "end_time": str(end), "speaker_label": f"spk_{index}"}

    segments = [build_entry(*turn) | {"items": [build_entry(*word) for word in list_words([turn])]} for turn in script]
    results = {
        "transcripts": [{"transcript": "..."}],
        "speaker_labels": {"channel_label": "ch_0", "speakers": 2, "segments": segments},
        "items": build_amazon_items(
            list_words(script), lambda index: {"speaker_label": f"spk_{index}"} if is_current else {}
        ),
    }
    if is_current:
        results["audio_segments"] = [build_entry(*turn) | {"transcript": turn[3], "items": [0, 1]} for turn in script]
    return {"jobName": "job", "accountId": "1", "status": "COMPLETED", "results": results}


def build_amazon_channels():
    channels = [
        {"channel_label": f"ch_{index}", "items": build_amazon_items(select_speaker(list_words(), index), lambda _: {})}
        for index in (1, 0)
    ]
    items = build_amazon_items(list_words(), lambda _: {})
    return {"results": {"items": items, "channel_labels": {"channels": channels, "number_of_channels": 2}}}


def build_call_analytics():
    def build_entry(start, end, _, text):
        return {"BeginOffsetMillis": convert_to_ms(start), "EndOffsetMillis": convert_to_ms(end), "Content": text}

    period = {"BeginOffsetMillis": 0, "EndOffsetMillis": 12_000, "DurationMillis": 12_000}
    transcript = [
        build_entry(*turn)
        | {"LoudnessScores": [70.1, None], "ParticipantRole": ("AGENT", "CUSTOMER")[turn[2]]}
        | {"Items": [*(build_entry(*word) for word in list_words([turn])), {"Type": "punctuation", "Content": "."}]}
        | {"IssuesDetected": [{"CharacterOffsets": {"Begin": 0, "End": 7}}]}
        for turn in SCRIPT
    ]
    return {
        "Channel": "VOICE",
        "Participants": [{"ParticipantRole": "AGENT"}, {"ParticipantRole": "CUSTOMER"}],
        "Categories": {"MatchedDetails": {"greeting": {"PointsOfInterest": [period]}}},
        "ConversationCharacteristics": {"Interruptions": {"InterruptionsByInterrupter": {"AGENT": [period]}}},
        "Transcript": transcript,
    }


def build_google_result(words, key_suffix, get_labels, **fields):
    entries = [
        {"word": text, f"start{key_suffix}": f"{start:g}s", f"end{key_suffix}": f"{end:g}s"} | get_labels(index)
        for start, end, index, text in words
    ]
    if key_suffix == "Offset" and words[0][0] == 0:
        del entries[0]["startOffset"]
    second_alternative = {
        "words": [{"word": "x", f"start{key_suffix}": "10s", f"end{key_suffix}": "11s"} | get_labels(1)]
    }
    return {
        "alternatives": [{"transcript": "...", "words": entries}, second_alternative],
        "resultEndTime": "9s",
    } | fields


def build_google_v1():
    results = [
        build_google_result(list_words([turn]), "Time", lambda _: {"speakerTag": 0}, channelTag=1) for turn in SCRIPT
    ]
    summary = build_google_result(list_words(), "Time", lambda index: {"speakerTag": index + 1})
    return {"name": "1", "done": True, "response": {"results": [*results, {"alternatives": [{}]}, summary]}}


def build_google_v2():
    results = [build_google_result(list_words(), "Offset", lambda index: {"speakerLabel": str(index + 1)})]
    return {"results": {"gs://bucket/uploads/call.wav": {"inlineResult": {"transcript": {"results": results}}}}}


def build_google_channels():
    results = [build_google_result(list_words([turn]), "Time", lambda _: {}, channelTag=turn[2] + 1) for turn in SCRIPT]
    return {"results": results, "totalBilledTime": "24s"}


def build_google_node():
    def build_entry(seconds):
        return {"seconds": str(int(seconds)), "nanos": round(seconds % 1 * 1000) * 10**6}

    words = [
        {"startTime": build_entry(start), "endTime": build_entry(end), "word": text, "speakerTag": index + 1}
        for start, end, index, text in list_words()
    ]
    return [{"results": [{"alternatives": [{"words": words}], "channelTag": 0}]}, None]


def build_deepgram(script=SCRIPT, seconds=RECORDING_SECONDS, *, is_multichannel, has_utterances=False):
    def build_entry(start, end, index, text):
        return {"start": start, "end": end, "speaker": 0 if is_multichannel else index, "word": text}

    words = list_words(script)
    channels = [
        {
            "search": [{"query": "card", "hits": [{"start": 3.1, "end": 3.8, "snippet": "card"}]}],
            "alternatives": [{"transcript": "...", "words": [build_entry(*word) for word in channel_words]}],
        }
        for channel_words in ([select_speaker(words, 0), select_speaker(words, 1)] if is_multichannel else [words])
    ]
    results = {"channels": channels, "topics": {"segments": [{"text": "x", "start_word": 0, "end_word": 3}]}}
    if has_utterances:
        results["utterances"] = [
            build_entry(*turn) | {"channel": turn[2], "words": [build_entry(*word) for word in list_words([turn])]}
            for turn in script
        ]
    return {"metadata": {"duration": seconds, "channels": len(channels)}, "results": results}


def build_deepgram_stream():
    messages = []
    for turn in SCRIPT:
        words = [{"word": text, "start": start, "end": end, "speaker": 0} for start, end, _, text in list_words([turn])]
        messages.append(
            {"type": "Results", "channel_index": [turn[2], 2], "start": 0.0, "duration": turn[1], "is_final": True}
            | {"channel": {"alternatives": [{"transcript": turn[3], "words": words}]}}
        )
    return "".join(json.dumps(message) + "\n" for message in [*messages, {"type": "Metadata", "duration": 12}])


def build_assemblyai(*, is_multichannel):
    def build_entry(start, end, index, text):
        voice = {"speaker": f"{index + 1}A", "channel": str(index + 1)} if is_multichannel else {"speaker": "AB"[index]}
        return {"text": text, "start": convert_to_ms(start), "end": convert_to_ms(end), "channel": None} | voice

    return {
        "audio_url": "https://example.com/upload/5c1f",
        "sentiment_analysis_results": [build_entry(*SCRIPT[1]) | {"sentiment": "NEGATIVE"}],
        "chapters": [{"headline": "A card", "start": 0, "end": 9000}],
        "words": [build_entry(*word) for word in list_words()],
        "utterances": [
            build_entry(*turn) | {"words": [build_entry(*word) for word in list_words([turn])]} for turn in SCRIPT
        ],
        "audio_start_from": None,
        "audio_duration": RECORDING_SECONDS,
        "speaker_labels": True,
    }


def build_funasr(key="rand_key_2yW4"):
    def list_timestamps(script):
        return [[convert_to_ms(start), convert_to_ms(end)] for start, end, _, _ in list_words(script)]

    sentences = [
        {"text": turn[3], "start": convert_to_ms(turn[0]), "end": convert_to_ms(turn[1]), "spk": turn[2]}
        | {"timestamp": list_timestamps([turn])}
        for turn in SCRIPT
    ]
    return [{"key": key, "text": "...", "timestamp": list_timestamps(SCRIPT), "sentence_info": sentences}]


def build_whisperx():
    def build_entry(start, end, index, text):
        return {"start": start, "end": end, "speaker": f"SPEAKER_0{index}", "word": text}

    words = [build_entry(*word) for word in list_words(SCRIPT[:2])]
    words.insert(1, {"word": "2024"})
    words.insert(4, {"word": "", "start": 3.2, "end": 3.3})
    segments = [
        {"start": 0.0, "end": 4.5, "text": " good morning my card broke", "speaker": "SPEAKER_01", "words": words},
        {"start": 6.0, "end": 9.0, "text": SCRIPT[2][3], "speaker": "SPEAKER_00", "words": []},
    ]
    return {"segments": segments, "word_segments": words, "language": "en"}


def build_whisper_cpp():
    transcription = [
        {
            "timestamps": {"from": format_timestamp(start, ","), "to": format_timestamp(end, ",")},
            "offsets": {"from": convert_to_ms(start), "to": convert_to_ms(end)},
            "text": f" {text}",
            "tokens": [{"text": "[_BEG_]", "offsets": {"from": 0, "to": 0}}, {"text": text, "id": 5}],
            "speaker": str(index),
        }
        for start, end, index, text in SCRIPT
    ]
    return {"model": {"audio": {"ctx": 1500}}, "params": {"model": "ggml-base.bin"}, "transcription": transcription}


def build_insanely_fast_whisper(script=SCRIPT):
    chunks = [{"timestamp": [start, end], "text": text} for start, end, _, text in script]
    speakers = [{"speaker": f"SPEAKER_0{turn[2]}"} | chunk for turn, chunk in zip(script, chunks, strict=True)]
    return {"speakers": speakers, "chunks": chunks, "text": "..."}


def build_teams_json():
    entries = [
        {"id": "a/1", "text": text, "speakerId": f"guid-{index}", "speakerDisplayName": ("Ann Lee", "Bob")[index]}
        | {"startOffset": format_timestamp(start) + "0000", "endOffset": format_timestamp(end) + "0000"}
        for start, end, index, text in SCRIPT
    ]
    return {"type": "Transcript", "subject": "Weekly", "entries": entries, "events": [{"startOffset": "00:00:00"}]}


def build_subtitles(payloads, script=SCRIPT, header="WEBVTT\n\n", separator=".", arrow=" --> "):
    cues = [
        f"{cue_number}\n{format_timestamp(start, separator)}{arrow}{format_timestamp(end, separator)}\n{payload}\n\n"
        for cue_number, ((start, end, *_), payload) in enumerate(zip(script, payloads, strict=True), 1)
    ]
    return header + "".join(cues)


def format_payloads(template, names):
    return [template.format(names[index], text) for _, _, index, text in SCRIPT]


def read_turns(recording, source, **options):
    (conversation,) = assign_speaker_tracks(
        list_utterances(recording), turns=source, corpus_options=CorpusOptions(**options)
    )
    return conversation.turns


def write_source(directory, name, content):
    path = directory / name
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")
    return path


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    samples = np.stack([synthesize_tone(frequency_hz, RECORDING_SECONDS) for frequency_hz in (220, 330)], axis=1)
    return write_wav(tmp_path_factory.mktemp("calls") / "call.wav", samples)


ZOOM_NAMES = ["Dr. Ann O'Neil (she/her)", "bob's iPhone"]
CHANNELS = ["channel 1", "channel 2"]
TRANSCRIPTS = {
    "amazon.json": (build_amazon_speakers(), ["spk_0", "spk_1"]),
    "amazon-channels.json": (build_amazon_channels(), CHANNELS),
    "call-analytics.json": (build_call_analytics(), ["AGENT", "CUSTOMER"]),
    "google-v1.json": (build_google_v1(), ["1", "2"]),
    "google-v2.json": (build_google_v2(), ["1", "2"]),
    "google-channels.json": (build_google_channels(), CHANNELS),
    "google-node.json": (build_google_node(), ["1", "2"]),
    "deepgram.json": (build_deepgram(is_multichannel=False), ["0", "1"]),
    "deepgram-channels.json": (build_deepgram(is_multichannel=True), ["0, channel 1", "0, channel 2"]),
    "deepgram-stream.jsonl": (build_deepgram_stream(), ["0, channel 1", "0, channel 2"]),
    "assemblyai.json": (build_assemblyai(is_multichannel=False), ["A", "B"]),
    "assemblyai-channels.json": (build_assemblyai(is_multichannel=True), ["1A, channel 1", "2A, channel 2"]),
    "funasr.json": (build_funasr(), ["0", "1"]),
    "funasr.jsonl": (json.dumps(build_funasr()[0]) + "\n", ["0", "1"]),
    "whisperx.json": (build_whisperx(), ["SPEAKER_00", "SPEAKER_01"]),
    "whisper-cpp.json": (build_whisper_cpp(), ["0", "1"]),
    "insanely-fast-whisper.json": (build_insanely_fast_whisper(), ["SPEAKER_00", "SPEAKER_01"]),
    "teams.json": (build_teams_json(), ["Ann Lee", "Bob"]),
    "zoom.vtt": (build_subtitles(format_payloads("{}: {}", ZOOM_NAMES)), ZOOM_NAMES),
    "zoom.txt": (build_subtitles(format_payloads("{}: {}", ["Speaker 1", "Lee, Bob"])), ["Speaker 1", "Lee, Bob"]),
    "zoom-chinese.vtt": (build_subtitles(format_payloads("{}\uff1a{}", ["张三", "李四"])), ["张三", "李四"]),
    "teams.vtt": (
        build_subtitles(
            [
                text.replace("card ", "<i>card</i>\n")
                for text in format_payloads("<v.a {}>{}</v>", ["R&amp;D", "Zo&#235;"])
            ],
            header='\ufeffWEBVTT - a title\n\nNOTE duration:"00:00:12"\n\nSTYLE\n::cue { color: red }\n\n',
            arrow="\t-->\t",
        ),
        ["R&D", "Zoë"],
    ),
    "whisper-cpp.srt": (
        build_subtitles(format_payloads("(speaker {}) {}", "01"), header="", separator=","),
        ["speaker 0", "speaker 1"],
    ),
    "whisper-cpp.txt": (
        "".join(
            f"[{format_timestamp(start)} --> {format_timestamp(end)}]  (speaker {index}) {turn}\n"
            for start, end, index, turn in SCRIPT
        ),
        ["speaker 0", "speaker 1"],
    ),
    "whisper-cpp.csv": (
        "start,end,speaker,text\n"
        + "".join(f'{1000 * start:.0f},{1000 * end:.0f},{index},"{turn}"\n' for start, end, index, turn in SCRIPT),
        ["0", "1"],
    ),
    "no-blank-lines.srt": (
        build_subtitles(format_payloads("[{}] {}", ["SPEAKER_00", "SPEAKER_01"]), header="").replace("\n\n", "\n"),
        ["SPEAKER_00", "SPEAKER_01"],
    ),
}


@pytest.mark.parametrize("name", TRANSCRIPTS)
def test_each_service_format_parses_to_turns_and_text(recording, tmp_path, name):
    content, voice_names = TRANSCRIPTS[name]
    path = write_source(tmp_path, name, content)
    turns = read_turns(recording, path)
    assert [(turn.start, turn.end, str(turn.voice)) for turn in merge_turns(turns, pause=0.01)] == [
        (start, end, voice_names[index]) for start, end, index, _ in SCRIPT
    ]
    assert " ".join(turn.text for turn in sorted(turns, key=lambda turn: turn.start)) == " ".join(
        turn[3] for turn in SCRIPT
    )
    if not isinstance(content, str):
        assert read_turns(recording, path.read_bytes()) == turns
    if isinstance(content, dict):
        assert read_turns(recording, content) == turns


def test_amazon_segments_are_used_where_items_have_no_speaker(recording):
    turns = read_turns(recording, build_amazon_speakers(is_current=False))
    assert [(turn.start, turn.end, turn.voice.speaker) for turn in turns] == [
        (start, end, f"spk_{index}") for start, end, index, _ in SCRIPT
    ]


def test_funasr_results_are_matched_by_key(recording):
    other_result = build_funasr("other")[0] | {"sentence_info": [{"start": 0, "end": 900, "spk": 7, "text": "hi"}]}
    assert {turn.voice.speaker for turn in read_turns(recording, [other_result, *build_funasr("call")])} == {"0", "1"}


def test_unpadded_teams_timestamps_count_milliseconds(recording):
    content = "WEBVTT\n\n0:0:0.0 --> 0:0:9.90\n<v Ann>Hi.</v>\n\n0:0:10.5 --> 0:0:11.250\n<v Bob>Hi.</v>\n"
    assert [(turn.start, turn.end) for turn in read_turns(recording, content.encode())] == [(0, 9.09), (10.005, 11.25)]


@pytest.mark.parametrize(
    ("payloads", "expected_speakers"),
    [
        (["Ann: Hi.", "The thing is: We lost.", "Note: it broke.", "Bob:\nOh.", "At 10:30?"], "Ann Ann Ann Bob Bob"),
        (["Hello?", "[Ann]: Hi.", "Well.", "[Bob]: No.", "Never."], "unknown Ann Ann Bob Bob"),
        (["[Ann]: Hi.", "[Ann]: So.", "Hm.", "[Bob]: No.", "[Bob]: No."], "Ann Ann unknown Bob Bob"),
        (["(speaker 0) Hi.", "(speaker ?) Hm.", "(speaker 1) No."], "speaker_0 unknown speaker_1"),
        (["<v Ann>Hi.</v> <v Bob>Hi.</v>", "- Ann: So?\n- Bob: No."], "Ann Bob Ann Bob"),
    ],
)
def test_speakers_of_cues(recording, payloads, expected_speakers):
    script = [(index, index + 1) for index in range(len(payloads))]
    turns = read_turns(recording, build_subtitles(payloads, script).encode())
    assert [turn.voice.speaker.replace(" ", "_") for turn in turns] == expected_speakers.split()


@pytest.mark.parametrize(
    ("fields", "expected_speaker"),
    [
        ("Ann 1 <NA>", "Ann"),
        ("Ann 1", "Ann"),
        ("Ann 87 0", "Ann"),
        ("Ann Lee 1e-3 <NA>", "Ann Lee"),
        ("Speaker 1 <NA> <NA>", "Speaker 1"),
        ("Speaker 2 <NA>", "Speaker 2"),
        ("Agent 7 1 <NA>", "Agent 7"),
        ("3 1 <NA>", "3"),
        ("Ann <NA> <NA> extra field", "Ann"),
    ],
)
def test_rttm_scores_are_not_part_of_the_name(recording, fields, expected_speaker):
    (turn,) = read_turns(recording, f"SPEAKER call 1 0.5 2.0 <NA> <NA> {fields}\n".encode())
    assert turn.voice.speaker == expected_speaker


def test_an_unnamed_audacity_label_has_an_unknown_speaker(recording):
    content = b"0.500000\t2.000000\tAnn\n2.500000\t3.000000\t\n4.000000\t4.000000\ta note on a door that slams\n"
    assert [turn.voice.speaker for turn in read_turns(recording, content)] == ["Ann", "unknown"]


def test_null_end_is_next_entry_start(recording):
    turns = read_turns(recording, build_insanely_fast_whisper([(0.5, None, 0, "a"), (3.0, 4.0, 1, "b")]))
    assert [(turn.start, turn.end) for turn in turns] == [(0.5, 3.0), (3.0, 4.0)]


def test_whole_seconds_that_fit_the_recording_are_not_milliseconds(tmp_path):
    long_recording = write_wav(tmp_path / "lecture.wav", synthesize_tone(seconds=200, rate=8000), 8000)
    (turn,) = read_turns(long_recording, [{"start": 10, "end": 190, "speaker": "Ann", "text": "a lecture"}])
    assert (turn.start, turn.end) == (10, 190)


def test_channels_of_a_transcript_stay_separate_voices_on_a_mono_mix(tmp_path):
    turns = read_turns(
        write_wav(tmp_path / "mix.wav", synthesize_tone(seconds=12)), build_deepgram(is_multichannel=True)
    )
    assert {turn.voice for turn in turns} == {(None, "0, channel 1"), (None, "0, channel 2")}


def test_last_whisper_segment_may_end_in_padding(recording):
    assert read_turns(recording, [{"start": 9.0, "end": 30.0, "speaker": "A", "text": "Bye."}])[0].start == 9


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "late.csv",
            "start,end,speaker\n1,2,A\n20,22,B\n",
            r"from 20 s to 22 s is past the end .* duration is 12\.\d s",
        ),
        ("long.csv", "start,end,speaker\n1,25,A\n", "is past the end"),
        ("blank.csv", "start,end,speaker\n1,2,A\n3,4,B\n,6,A\n", "row 4: its start is empty"),
        ("marker.csv", "start,end,speaker\n1,2,A\nN/A,6,A\n", "row 3: its start is empty"),
        ("ends.csv", "end,speaker\n2,A\n", "it has no start"),
        ("null.json", build_insanely_fast_whisper([(1, 2, 0, "a"), (None, 4, 1, "b")]), r"speakers\[1\]: its start"),
        ("channel.csv", "start,end,speaker,channel\n1,2,A,1\n3,4,B,3\n", "name channel 3, but .* has 2 channels"),
        ("short.json", build_deepgram(SCRIPT[:2], 5.0, is_multichannel=False), r"a recording of 5\.0 s, but"),
        ("named.json", {"audio_path": "other.wav"} | build_whisperx(), "its turns are for other.wav"),
        (
            "whisper.json",
            {"segments": [{"id": 0, "seek": 0, "start": 0, "end": 2, "text": "Hi"}]},
            "has no speaker labels",
        ),
        ("untimed.json", {"results": [{"alternatives": [{"transcript": "Hi"}]}]}, "no entries with a start and an end"),
        ("broken.vtt", "WEBVTT\n\n00:01.000 --> 00:0x\nAnn: Hi\n", "line 3: expected times"),
        ("plain.srt", build_subtitles(["Hi.", "Warning: Hot.", "Bye."], header=""), "has no speaker labels"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_turns_that_do_not_describe_the_recording_are_rejected(recording, tmp_path, name, content, message):
    with pytest.raises(EmovoteError, match=message) as error_info:
        read_turns(recording, write_source(tmp_path, name, content))
    assert name in str(error_info.value)


def test_turns_for_same_name_in_other_directory_are_rejected(tmp_path):
    first = write_wav(tmp_path / "day1" / "call.wav", synthesize_tone(220, 3))
    second = write_wav(tmp_path / "day2" / "call.wav", synthesize_tone(330, 3))

    def write_turns(file):
        return write_table(tmp_path / "turns.csv", [{"file": file, "start": 0, "end": 2, "speaker": "Ann"}])

    for stated_name in ("day1/call.wav", str(first), "monday/call.wav", "/elsewhere/day1/call.wav"):
        with pytest.raises(EmovoteError, match=r"its turns are for .*, but the recordings are day2/call\.wav"):
            read_turns(second, write_turns(stated_name))
    for stated_name in ("call", "./day2/call.wav", "export/day2/call.wav", "/elsewhere/uploads/call.wav"):
        assert len(read_turns(second, write_turns(stated_name))) == 1


def test_turn_file_next_to_other_recording_matches_only_its_copies(tmp_path):
    write_wav(tmp_path / "day1" / "call.wav", synthesize_tone(220, 5))
    source = write_source(tmp_path / "day1", "call.csv", "start,end,speaker\n0,2,Ann\n")
    assert len(read_turns(write_wav(tmp_path / "denoised.wav", synthesize_tone(220, 5) / 2), source)) == 1
    for name, seconds in (("day2/call.wav", 5), ("meeting.wav", 20)):
        with pytest.raises(EmovoteError, match="which is in the same directory"):
            read_turns(write_wav(tmp_path / name, synthesize_tone(330, seconds)), source)


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


def synthesize_call(table, directory, speaker_indices):
    """Write stereo.wav and mono.wav, in which speaker 0 is neutral and speaker 1 is angry. Return the script."""
    blocks, script, sample_count = [], [], 0
    for turn_index, speaker_index in enumerate(speaker_indices):
        stem = ("female1_neutral", "male1_anger")[speaker_index]
        samples = wavfile.read(table.parent / f"{stem}_{turn_index}.wav")[1] / 32768
        block = np.zeros((len(samples) + RATE // 2, 2))
        block[: len(samples), speaker_index] = samples
        times = (round(count / RATE, 2) for count in (sample_count, sample_count + len(samples)))
        script.append((*times, speaker_index, "some more text"))
        blocks.append(block)
        sample_count += len(block)
    write_wav(directory / "stereo.wav", np.concatenate(blocks))
    write_wav(directory / "mono.wav", np.concatenate(blocks).sum(axis=1))
    return script


def test_deepgram_words_give_a_row_per_channel_or_speaker(model, table, tmp_path):
    script = synthesize_call(table, tmp_path, (0, 1, 0, 1))
    seconds = script[-1][1] + 0.5
    rows, utterance_rows = (
        model.predict(
            tmp_path / "stereo.wav",
            turns=build_deepgram(script, seconds, is_multichannel=True, has_utterances=has_utterances),
        )
        for has_utterances in (False, True)
    )
    assert [(row.channel, row.label) for row in rows] == [(1, "neutral"), (2, "anger")]
    assert [row.probabilities for row in utterance_rows] == [row.probabilities for row in rows]
    rows = model.predict(tmp_path / "mono.wav", turns=build_deepgram(script, seconds, is_multichannel=False))
    assert [(row.speaker, row.label) for row in rows] == [("0", "neutral"), ("1", "anger")]


@pytest.mark.parametrize("names", [("Ann Lee", "Bob Ray"), ("Speaker 1", "Bob Ray")])
def test_zoom_cues_give_a_row_per_name(model, table, tmp_path, names):
    script = synthesize_call(table, tmp_path, (0, 1, 0, 1))
    content = build_subtitles([f"{names[turn[2]]}: Some text." for turn in script], script).replace("\n", "\r\n")
    rows = model.predict(tmp_path / "mono.wav", turns=content.encode())
    assert [(row.speaker, row.label) for row in rows] == [(names[0], "neutral"), (names[1], "anger")]


def test_srt_that_names_a_speaker_only_on_change_has_no_unknown_row(model, table, tmp_path):
    script = synthesize_call(table, tmp_path, (0, 0, 1, 1))
    content = build_subtitles(["Speaker 1: Hi.", "Text.", "Speaker 2: No.", "Text."], script, header="", separator=",")
    rows = model.predict(tmp_path / "mono.wav", turns=write_source(tmp_path, "mono.srt", content), timeline=True)
    assert [(row.speaker, row.label) for row in rows] == [("Speaker 1", "neutral")] * 2 + [("Speaker 2", "anger")] * 2


def test_a_last_null_end_is_the_end_of_the_recording(model, table, tmp_path):
    script = synthesize_call(table, tmp_path, (0, 1))
    document = build_insanely_fast_whisper([script[0], (script[1][0], None, 1, "text")])
    rows = model.predict(tmp_path / "mono.wav", turns=write_source(tmp_path, "mono.json", document), timeline=True)
    assert [(row.speaker, row.label) for row in rows] == [("SPEAKER_00", "neutral"), ("SPEAKER_01", "anger")]
    assert rows[1].end == pytest.approx(script[1][1], abs=0.3)


def test_harper_transcripts_and_rttm_give_the_same_turns(shared):
    calls = list_utterances(shared / "harper" / "calls")[:5]
    from_json, from_rttm = (
        [turn for call in assign_speaker_tracks(calls, turns=shared / "harper" / name) for turn in call.turns]
        for name in ("calls", "calls.rttm")
    )
    assert all(turn.text for turn in from_json)
    assert sorted((turn.start, round(turn.end, 3), turn.voice) for turn in from_json) == sorted(
        (turn.start, round(turn.end, 3), turn.voice) for turn in from_rttm
    )
