"""Streaming, in chunks through `listen` and through a pipe. The reference is what `predict` gives for the file."""

import gc
import io
import json
import signal
import struct
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RATE, encode_audio, resample_to, synthesize_chord, write_wav

import emovote
from emovote.audio import load_audio
from emovote.audio.clip import Clip
from emovote.audio.dsp.silence import trim_silence
from emovote.audio.io.pipes import Pipe
from emovote.audio.segmentation.segmenter import LowLatencySegmentation, Segmentation, Segmenter
from emovote.audio.segmentation.segments import SpeechSegment
from emovote.cli.commands import app
from emovote.corpus.records import Utterance
from emovote.inference.model import Model
from emovote.recipes.loading import load_recipe

# Under this prior, each prediction depends on the speaker baseline of the earlier segments.
MOSTLY_NEUTRAL = "neutral=0.7"


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture(scope="module")
def sentences(table):
    labels = ("neutral", "anger", "sadness")
    return [trim_silence(load_audio(table.parent / f"male1_{label}_0.wav")) for label in labels]


@pytest.fixture(scope="module")
def monologue(sentences):
    first, second, third = sentences
    return np.concatenate(
        [np.pad(first, RATE // 2), synthesize_chord(1), np.pad(second, RATE // 3), np.zeros(RATE // 3), third]
    )


def feed_chunks(session, chunks):
    return [prediction for chunk in chunks for prediction in session.feed(chunk)] + session.close()


def assert_predictions_close(predictions, expected):
    for prediction, reference in zip(predictions, expected, strict=True):
        assert (prediction.times, prediction.label, prediction.error) == (
            reference.times,
            reference.label,
            reference.error,
        )
        assert prediction.probabilities | prediction.values == pytest.approx(
            reference.probabilities | reference.values, abs=1e-5
        )


def find_low_latency_times(samples, cuts=(), **options):
    segmenter = LowLatencySegmentation(**options).create_segmenter()
    return [
        (segment.start, segment.end) for segment in feed_chunks(segmenter, np.split(np.float32(samples), sorted(cuts)))
    ]


@settings(max_examples=8)
@given(
    fractions=st.lists(st.floats(0, 1), max_size=40),
    rate=st.sampled_from([16_000, 22_050, 48_000]),
    channels=st.sampled_from([1, 2]),
    as_bytes=st.booleans(),
)
def test_streamed_timeline_equals_that_of_the_file_for_any_chunking(
    model, monologue, fractions, rate, channels, as_bytes
):
    samples = np.int16(np.outer(resample_to(monologue, rate), [20_000, 9_000][:channels]))
    content = samples.tobytes() if as_bytes else samples
    cuts = [0, *sorted(int(fraction * len(content)) for fraction in fractions), len(content)]
    session = model.listen(rate, channels=channels, prior=MOSTLY_NEUTRAL)
    predictions = feed_chunks(session, [content[start:end] for start, end in pairwise(cuts)])
    assert len(predictions) == 3
    assert_predictions_close(predictions, model.predict((samples, rate), timeline=True, prior=MOSTLY_NEUTRAL))


@settings(max_examples=10)
@given(
    cuts=st.lists(st.integers(0, 7 * RATE), max_size=30),
    gap=st.integers(0, RATE),
    gain=st.sampled_from([0.02, 1]),
    pause=st.sampled_from([0.05, 0.4, 2]),
)
def test_low_latency_segments_do_not_depend_on_chunk_size(sentences, cuts, gap, gain, pause):
    first, second, third = sentences
    samples = np.concatenate([gain * first, np.zeros(gap), second, third])
    samples += np.random.default_rng(0).normal(0, 1e-3, len(samples))
    times = find_low_latency_times(samples, pause=pause, longest=3)
    assert find_low_latency_times(samples, cuts, pause=pause, longest=3) == times
    assert np.all(np.diff(np.ravel(times)) > -1e-9)


def test_remainder_is_returned_after_a_premature_provisional_segment(sentences, monkeypatch):
    samples = np.pad(sentences[0], (0, 2 * RATE))
    (final_segment,) = feed_chunks(Segmentation().create_segmenter(), [samples])
    provisional_segments = [SpeechSegment.from_samples(final_segment.start, final_segment.samples[: RATE // 2])]
    monkeypatch.setattr(Segmenter, "peek_segments", lambda self: (provisional_segments, 16))
    assert find_low_latency_times(samples) == [(0, 0.5), (0.5, pytest.approx(final_segment.end))]


def test_a_sentence_is_predicted_within_0_6_s_of_audio_after_it(model, sentences):
    session = model.listen(RATE)
    for sentence in sentences:
        assert session.feed(sentence) == []
        (prediction,) = session.feed(np.zeros(int(0.6 * RATE)))
        assert prediction.end == pytest.approx(session.seconds - 0.6, abs=0.25)
    assert session.close() == session.close() == []
    with pytest.raises(emovote.EmovoteError, match="closed"):
        session.feed(sentence)


def test_a_sound_cards_buffer_may_be_reused_and_may_have_channels_first(model, sentences):
    stereo = np.stack([np.zeros_like(sentences[1]), sentences[1]])
    buffer = np.empty_like(stereo)

    def iter_chunks():
        for chunk in np.split(stereo, [800, 801, 803, 8000, 16_000], axis=1):
            buffer[:, : chunk.shape[1]] = chunk
            yield buffer[:, : chunk.shape[1]]

    expected = model.predict((stereo, RATE), timeline=True, channel=2)
    assert_predictions_close(feed_chunks(model.listen(RATE, channel=2), iter_chunks()), expected)


def test_channels_of_opposite_phase_do_not_cancel(model, monologue):
    predictions = feed_chunks(model.listen(RATE), np.array_split(np.c_[monologue, -monologue], 50))
    assert [prediction.end for prediction in predictions] == [
        prediction.end for prediction in model.predict((monologue, RATE), timeline=True)
    ]


@pytest.mark.parametrize("samples", [np.zeros(0), np.ones(100), np.zeros(RATE), synthesize_chord(2)], ids=len)
def test_audio_without_speech_ends_with_the_rejection_of_its_file(model, samples):
    assert_predictions_close(feed_chunks(model.listen(RATE), [samples]), model.predict((samples, RATE), timeline=True))


@pytest.mark.parametrize(
    ("chunk", "cause"),
    [
        ([1, 2], "64-bit"),
        ("a.wav", "expected numbers"),
        (np.r_[synthesize_chord(9), np.inf], "not finite"),
        (np.ones((99, 2)), "shape"),
    ],
)
def test_an_invalid_chunk_is_rejected_and_changes_no_state(model, sentences, chunk, cause):
    session = model.listen(RATE)
    session.feed(sentences[0])
    with pytest.raises(emovote.EmovoteError, match=cause):
        session.feed(chunk)
    assert_predictions_close(session.close(), model.predict((sentences[0], RATE), timeline=True))


def test_options_that_need_a_whole_recording_are_rejected(model):
    with pytest.raises(emovote.EmovoteError, match="select one channel"):
        model.listen(RATE, channel="all")
    recipe = load_recipe(model.fitted.recipe, {"speaker_normalization": True})
    normalizing = Model(replace(model.stored, fitted=replace(model.fitted, recipe=recipe)), model.resources)
    with pytest.raises(emovote.EmovoteError, match="cannot predict a stream"):
        normalizing.listen(RATE)


def test_stream_memory_stays_constant(model, sentences):
    session, sizes, object_counts = model.listen(RATE), [], []
    period = np.resize(np.pad(sentences[1][: RATE // 2], (0, RATE)), 512 * 40)
    tracemalloc.start()
    try:
        for count in (4, 12):
            assert sum(len(session.feed(period)) for _ in range(count)) == count
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
            object_counts.append(
                sum(str(type(instance).__module__).startswith("emovote") for instance in gc.get_objects())
            )
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < period.nbytes
    assert object_counts[1] == object_counts[0]


class ShortReadStream(io.BytesIO):
    def read1(self, size):
        return super().read1(min(size, 777))


def create_piped_utterance(content):
    return Utterance("pipe", "pipe", audio=Pipe(ShortReadStream(content)))


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [("wav", "pcm_s24le", 44_100), ("mp3", "mp3", 22_050), ("adts", "aac", RATE), ("webm", "libopus", 48_000)],
)
def test_a_pipe_is_predicted_like_its_file_and_before_its_end(model, monologue, tmp_path, container, codec, rate):
    content = encode_audio(tmp_path / "talk", resample_to(monologue, rate), container, codec, rate).read_bytes()
    stream = ShortReadStream(content)
    predictions = model.stream(Utterance("pipe", "pipe", audio=Pipe(stream)), timeline=True)
    first = next(predictions)
    assert stream.tell() < 0.6 * len(content)
    assert_predictions_close([first, *predictions], model.predict(content, timeline=True))


@pytest.mark.parametrize("declared", [0, 2000, 0x7FFFF000, 0xFFFFFFFF, None])
def test_a_piped_wav_is_read_to_its_end_but_not_into_its_tags(monologue, tmp_path, declared):
    path = write_wav(tmp_path / "talk.wav", monologue[RATE // 2 :])
    content = path.read_bytes()
    if declared is None:
        content += b"LIST" + struct.pack("<I", 400) + 100 * b"INFO"
    else:
        content = content[:40] + struct.pack("<I", declared) + content[44:]
    assert np.array_equal(load_audio(Clip(Pipe(ShortReadStream(content)))), load_audio(path))


def test_a_damaged_pipe_keeps_true_times(model, monologue, tmp_path):
    content = bytearray(encode_audio(tmp_path / "talk", monologue, "mp3", "mp3").read_bytes())
    start, size = len(content) * 4 // 10, len(content) // 20
    content[start : start + size] = bytes(size)
    last = model.predict(create_piped_utterance(content), timeline=True)[-1]
    assert last.start == pytest.approx(model.predict((monologue, RATE), timeline=True)[-1].start, abs=0.1)
    assert last.lost_seconds > 0.2


def test_an_unreadable_pipe_is_rejected_with_the_cause(model, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 40 * RATE)
    index_at_the_end = encode_audio(tmp_path / "a.m4a", noise, "ipod", "alac").read_bytes()
    for content, cause in ((b"", "nothing came"), (b"hello", "known format"), (index_at_the_end, "pass it as a file")):
        (rejected,) = model.predict(create_piped_utterance(content), timeline=True)
        assert cause in rejected.error


@pytest.mark.filterwarnings("error")  # pytest turns what PyAV would print into a warning
def test_ctrl_c_during_a_pipe_read_propagates_and_prints_nothing(monologue, tmp_path):
    class InterruptedStream(ShortReadStream):
        def read1(self, size):
            if self.tell() > 100_000:
                signal.raise_signal(signal.SIGINT)
            return super().read1(size)

    with pytest.raises(KeyboardInterrupt):
        load_audio(Pipe(InterruptedStream(write_wav(tmp_path / "talk.wav", monologue).read_bytes())))


def test_the_command_prints_rows_while_its_pipe_is_still_open(model_file, monologue, tmp_path):
    content = write_wav(tmp_path / "talk.wav", monologue).read_bytes()
    arguments = [sys.executable, "-m", "emovote", "predict", "-", "--timeline", "--json", "--model", model_file]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(content[: len(content) // 2])
        process.stdin.flush()
        first = json.loads(process.stdout.readline())
        rest, _ = process.communicate(content[len(content) // 2 :])
    assert (first["file"], first["label"], len(rest.splitlines()), process.returncode) == ("stdin", "neutral", 2, 0)


def test_without_a_timeline_standard_input_is_one_recording(model_file, speech, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(speech.read_bytes())))
    assert not app(["predict", "-", str(speech), "--json", "--model", str(model_file)], standalone_mode=False)
    from_input, from_file = map(json.loads, capsys.readouterr().out.splitlines())
    assert from_input == pytest.approx(from_file | {"file": "stdin"}, abs=1e-5)
