"""Voice activity detection with Silero VAD. An energy threshold would accept noise, tones and music."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

FRAME_SAMPLES = 512  # samples: 32 ms
# The gain control looks this many frames ahead, so that the gain has already dropped at a speech onset.
LOOKAHEAD_FRAMES = 16

_CONTEXT_SAMPLES = 64
_PITCH_RATIO, _LOUD_DB = 0.75, 20
_TARGET_DB = -20.0
_QUIETEST_DB = -75.0
_RELEASE_DB_PER_FRAME = 0.1
_ACTIVE_PROBABILITY, _MIN_RUN_FRAMES = 0.3, 3
# Whispers get low probabilities. A segment is therefore speech if, within 2 s, it has 0.2 s above 0.5 or 0.6 s above
# 0.15. Each pair is (probability, frame count).
_EVIDENCE, _EVIDENCE_WINDOW = ((0.5, 6), (0.15, 19)), 64
_CONFIDENT_PROBABILITY, _MIN_CONFIDENT_FRAMES = 0.9, 20
_MIN_CONFIRMED_FRAMES = 6


def compute_frame_levels(frames: np.ndarray) -> np.ndarray:
    """Return the level of each frame in dBFS."""
    return 10 * np.log10(frames.var(1) + 1e-12)


def detect_audible_frames(levels: np.ndarray) -> np.ndarray:
    """Return 1 for each non-silent frame and 0 otherwise, as the probabilities when VAD is disabled."""
    return (levels > _QUIETEST_DB - 15).astype(float)


def detect_speech_frames(probabilities: np.ndarray) -> np.ndarray:
    """Return the mask of speech frames. Runs shorter than 0.1 s, such as drum beats, are excluded."""
    run = np.ones(_MIN_RUN_FRAMES)
    if len(probabilities) < _MIN_RUN_FRAMES:
        return np.zeros(len(probabilities), bool)
    begins_run = np.convolve(probabilities > _ACTIVE_PROBABILITY, run, "valid") == _MIN_RUN_FRAMES
    return np.convolve(begins_run, run) > 0


def can_start_speech(probability: float) -> bool:
    """Return whether a frame could be the first of a run of speech frames."""
    return probability > _ACTIVE_PROBABILITY


def is_speech(samples: np.ndarray, probabilities: np.ndarray) -> bool:
    """Verify that a candidate segment is speech.

    The VAD responds to the onset of any sound. An uncertain segment is therefore repeated 3 times, and only the last
    repetition is scored: the response to a tone or to music decays, and the response to a word does not.
    """
    if np.count_nonzero(probabilities > _CONFIDENT_PROBABILITY) >= _MIN_CONFIDENT_FRAMES:
        return True
    if not _has_speech_evidence(probabilities):
        return False
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    repeated = np.tile(frames, (3, 1))
    last_repetition = VoiceActivityDetector().predict_frames(repeated, compute_frame_levels(repeated))[-len(frames) :]
    return bool(detect_speech_frames(last_repetition).sum() >= _MIN_CONFIRMED_FRAMES)


def _has_speech_evidence(probabilities: np.ndarray) -> bool:
    window = np.ones(_EVIDENCE_WINDOW)
    return any(np.convolve(probabilities > level, window).max() >= frames for level, frames in _EVIDENCE)


class VoiceActivityDetector:
    """Streaming VAD for one recording, with gain control, so that the result does not depend on the level.

    The network misses screams, whose pitch is above its training range. Loud frames with a low probability are
    therefore also scored at 3/4 of their pitch, and the higher probability is used.
    """

    def __init__(self) -> None:
        self._network, self._lowered_pitch_network = _SileroNetwork(), _SileroNetwork()
        self._context = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._peak_db = _QUIETEST_DB

    def predict_frames(self, frames: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return the speech probability of each of the next `frames`. `levels`, in dB, may include lookahead frames."""
        peaks = self._track_peaks(levels, len(frames))
        gains = 10 ** ((_TARGET_DB - peaks) / 20)
        leveled = (frames - frames.mean(1, keepdims=True)) * gains[:, None].astype(np.float32)
        contexts = np.vstack([self._context, leveled[:, -_CONTEXT_SAMPLES:]])
        self._context = contexts[-1]
        inputs = np.hstack([contexts[:-1], leveled])
        probabilities = self._network.run(inputs)
        is_uncertain = (probabilities < _CONFIDENT_PROBABILITY) & (levels[: len(frames)] > peaks - _LOUD_DB)
        if is_uncertain.any():
            probabilities[is_uncertain] = np.maximum(
                probabilities[is_uncertain], self._lowered_pitch_network.run(_lower_pitch(inputs[is_uncertain]))
            )
        return probabilities

    def _track_peaks(self, levels: np.ndarray, frame_count: int) -> np.ndarray:
        """Track the peak level, with an instant attack and a release of 3 dB per second."""
        padded = np.pad(levels, (0, frame_count + LOOKAHEAD_FRAMES - len(levels)), constant_values=_QUIETEST_DB)
        lookahead_peaks = (
            np.lib.stride_tricks.sliding_window_view(padded, LOOKAHEAD_FRAMES + 1).max(1).clip(_QUIETEST_DB)
        )
        release_db = _RELEASE_DB_PER_FRAME * np.arange(1, frame_count + 1)
        peaks = np.maximum.accumulate(np.maximum(lookahead_peaks + release_db, self._peak_db)) - release_db
        self._peak_db = peaks[-1]
        return peaks


def _lower_pitch(inputs: np.ndarray) -> np.ndarray:
    """Lower the pitch: resample the last 3/4 of each row to its full length by linear interpolation."""
    width = inputs.shape[1]
    positions = np.arange(width) * _PITCH_RATIO + (width - 1) * (1 - _PITCH_RATIO)
    left_indices = np.minimum(positions.astype(int), width - 2)
    fractions = (positions - left_indices).astype(np.float32)
    return inputs.take(left_indices, 1) * (1 - fractions) + inputs.take(left_indices + 1, 1) * fractions


class _SileroNetwork:
    def __init__(self) -> None:
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)

    def run(self, inputs: np.ndarray) -> np.ndarray:
        arguments = {"input": inputs, "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = _load_session().run(None, arguments)
        return probabilities.ravel()


@cache
def _load_session() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    weights = files("emovote.audio").joinpath("data", "silero_vad.onnx").read_bytes()
    return onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
