"""Score two-party calls simulated from RAVDESS actors, who are not in the built-in model's training set.

The actors alternate, one sentence each. Every segment is scored against the label of its speaker's sentence, and a
sentence without a segment counts as an error. The baseline is the prediction of the same clips one by one.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from common import build_parser, print_header, print_row

import emovote
from emovote.api.arguments import read_corpora
from emovote.audio import load_audio
from emovote.core.probability import compute_uar

RATE = 16_000
# Ranges of the time from the end of one sentence to the start of the next, in seconds.
GAPS, INTERRUPTIONS = (0.1, 0.6), (-0.6, 0.0)
# Maximum error of simulated diarization boundaries.
BOUNDARY_ERROR_SECONDS = 0.15
# Gain, delay and reverberation time of the synthetic crosstalk.
CROSSTALK_DB, CROSSTALK_SECONDS, ROOM_SECONDS = -20, 0.005, 0.2


@dataclass(frozen=True)
class Sentence:
    """A sentence in a call. `start` and `end` bound its speech, in seconds."""

    label: str
    channel_index: int
    start: float
    end: float


@dataclass(frozen=True)
class Call:
    sentences: list
    channels: np.ndarray

    @property
    def mono(self):
        return self.channels.mean(1)

    def build_turns(self, error_seconds=0.0):
        shifts = np.random.default_rng(0).uniform(-error_seconds, error_seconds, (len(self.sentences), 2))
        pairs = zip(self.sentences, shifts, strict=True)
        return [
            (sentence.start + start_shift, sentence.end + end_shift, str(sentence.channel_index))
            for sentence, (start_shift, end_shift) in pairs
        ]

    @property
    def with_crosstalk(self):
        from scipy.signal import fftconvolve

        length = int(ROOM_SECONDS * RATE)
        impulse_response = np.random.default_rng(0).standard_normal(length) * 10 ** (-3 * np.arange(length) / length)
        impulse_response[0] = np.linalg.norm(impulse_response)
        impulse_response = np.pad(
            impulse_response / np.linalg.norm(impulse_response), (int(CROSSTALK_SECONDS * RATE), 0)
        ) * 10 ** (CROSSTALK_DB / 20)
        crosstalk = fftconvolve(self.channels[:, ::-1], impulse_response[:, None], axes=0)[: len(self.channels)]
        return (self.channels + crosstalk).astype(np.float32)


def find_speech_bounds(samples):
    """Return the range in seconds whose level is within 35 dB of the peak, independently of emovote's detector."""
    frames = samples[: len(samples) // 160 * 160].reshape(-1, 160).std(1)
    active_frames = np.flatnonzero(frames > frames.max() * 10 ** (-35 / 20))
    return active_frames[0] / 100, (active_frames[-1] + 1) / 100


def simulate_call(utterances, gaps, rng):
    """Add each complete clip, with its background noise, to its actor's channel."""
    sentences, channels, start_seconds = [], np.zeros((6 * len(utterances) * RATE, 2), np.float32), 2.0
    for index, utterance in enumerate(utterances):
        samples = load_audio(utterance.file)
        speech_start, speech_end = find_speech_bounds(samples)
        channels[int((start_seconds - speech_start) * RATE) :][: len(samples), index % 2] += samples
        sentences.append(Sentence(utterance.label, index % 2, start_seconds, start_seconds + speech_end - speech_start))
        start_seconds = sentences[-1].end + rng.uniform(*gaps)
    return Call(sentences, channels[: int((start_seconds + 2) * RATE)])


def sample_call_utterances(corpus, classes, call_count, per_class, rng):
    """Yield, for each call, the utterances of two actors in alternation."""
    actors = rng.permutation(sorted({utterance.speaker for utterance in corpus.utterances}))
    for pair in actors[: 2 * call_count].reshape(-1, 2):
        utterances_by_actor = []
        for actor in pair:
            selected = []
            for label in classes:
                candidates = [
                    utterance
                    for utterance in corpus.utterances
                    if utterance.speaker == actor and utterance.label == label
                ]
                selected += list(rng.permutation(candidates)[:per_class])
            utterances_by_actor.append(rng.permutation(selected))
        yield [utterance for exchange in zip(*utterances_by_actor, strict=True) for utterance in exchange]


def score_call(call, segments):
    """Return each sentence's (is_correct, seconds) pairs by segment, and the seconds outside any sentence."""
    outcomes, misattributed_seconds = [[] for _ in call.sentences], 0.0
    for segment in filter(lambda segment: segment.is_predicted, segments):
        overlaps = [
            min(segment.end, sentence.end) - max(segment.start, sentence.start)
            if matches_party(segment, sentence.channel_index)
            else 0
            for sentence in call.sentences
        ]
        best_index = int(np.argmax(overlaps))
        misattributed_seconds += max(segment.seconds - max(overlaps[best_index], 0) - 0.5, 0)  # allow 0.5 s of padding
        if overlaps[best_index] > 0:
            outcomes[best_index].append((segment.label == call.sentences[best_index].label, segment.seconds))
    return outcomes, misattributed_seconds


def matches_party(segment, channel_index):
    if segment.speaker:
        return segment.speaker == str(channel_index)
    return segment.channel in (None, channel_index + 1)


def score_correctness(labels, correctness):
    """Return the UAR in percent. `correctness` is the correctly labelled fraction of each item."""
    class_indices = np.unique(labels, return_inverse=True)[1]
    return 100 * compute_uar(np.bincount(class_indices, correctness), np.bincount(class_indices))


def report_condition(name, calls, results, baseline_uar):
    by_segment, by_sentence, misattributed_seconds = [], [], 0.0
    for call, segments in zip(calls, results, strict=True):
        outcomes, call_misattributed_seconds = score_call(call, segments)
        misattributed_seconds += call_misattributed_seconds
        for sentence, outcome in zip(call.sentences, outcomes, strict=True):
            correctness, seconds = zip(*outcome or [(False, 1.0)], strict=True)
            by_segment += [(sentence.label, is_correct) for is_correct in correctness]
            by_sentence.append((sentence.label, np.average(correctness, weights=seconds)))
    scores = [score_correctness(*zip(*pairs, strict=True)) for pairs in (by_segment, by_sentence)]
    cells = [f"{score:.1f} ({score - baseline_uar:+.1f})" for score in scores]
    print_row(name, len(by_segment), *cells, f"{misattributed_seconds:.0f}")


# name: (gap range, function that returns a call's samples and the options of predict)
CONDITIONS = {
    "stereo": (GAPS, lambda call: (call.channels, {"channel": "all"})),
    "turns": (GAPS, lambda call: (call.mono, {"turns": call.build_turns()})),
    "rough-turns": (GAPS, lambda call: (call.mono, {"turns": call.build_turns(BOUNDARY_ERROR_SECONDS)})),
    "interrupted-turns": (INTERRUPTIONS, lambda call: (call.mono, {"turns": call.build_turns()})),
    "crosstalk": (GAPS, lambda call: (call.with_crosstalk, {"channel": "all"})),
    "neither": (GAPS, lambda call: (call.mono, {})),
}

if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--calls", type=int, default=12, help="number of calls, each with two new actors; at most 12")
    parser.add_argument("--per-class", type=int, default=4, help="sentences per actor and class; 4 at most")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--prior", default="equal", help="'default' uses the model's prior and speaker baselines")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    model, prior = emovote.load(jobs=options.jobs), None if options.prior == "default" else options.prior
    (corpus,) = read_corpora([options.data / "ravdess"], {}, Path())
    clips = list(
        sample_call_utterances(corpus, model.classes, options.calls, options.per_class, np.random.default_rng(0))
    )
    all_utterances = [utterance for utterances in clips for utterance in utterances]
    predictions = model.predict(all_utterances, prior=prior)
    baseline_uar = score_correctness(
        [utterance.label for utterance in all_utterances],
        [
            prediction.label == utterance.label
            for prediction, utterance in zip(predictions, all_utterances, strict=True)
        ],
    )
    print_header("Call", "Scored", "UAR of segments", "UAR of sentences, by time", "Misattributed seconds")
    print_row("clips alone", len(all_utterances), f"{baseline_uar:.1f}", f"{baseline_uar:.1f}", "")
    for name in options.conditions:
        gaps, prepare_input = CONDITIONS[name]
        calls = [simulate_call(utterances, gaps, np.random.default_rng(seed)) for seed, utterances in enumerate(clips)]
        results = [
            model.predict((samples, RATE), timeline=True, prior=prior, **predict_options)
            for samples, predict_options in map(prepare_input, calls)
        ]
        report_condition(name, calls, results, baseline_uar)
