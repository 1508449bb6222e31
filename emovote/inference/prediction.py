"""The result of a prediction."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from emovote.audio.segmentation.turns import TimeRange
from emovote.core.errors import Rejection
from emovote.corpus.records import Utterance

UNSURE = "unsure"
# Outputs for people mark a label with a lower probability.
DOUBTFUL_PROBABILITY = 0.6


class BaselineKind(StrEnum):
    """The speech from which a prediction's speaker baseline was estimated."""

    NONE = "none"
    RECORDING = "recording"  # all segments of the speaker in the recording
    STREAM = "stream"  # the speaker's segments so far
    REFERENCE = "reference"  # the known neutral speech that `baseline` names


@dataclass(frozen=True)
class Prediction:
    """The prediction for a recording, a speaker track, a segment or a window.

    Attributes
    ----------
    file : str
    start, end : float or None
        Seconds in the file. Only a rejected input may lack them.
    label : str or None
        The most probable class, or "unsure". It is None for regression, and unless `is_predicted`.
    probabilities : dict of str to float
        By class.
    votes : dict
        By recognizer: a label, or for regression a value per target.
    refusal : Rejection or None
        Why the input has no prediction.
    lost_seconds : float
        The duration that could not be decoded; in a timeline, in the part that had been read.
    channel : int or None
        From 1.
    speaker : str
    overlap : float
        The fraction of the speech during which another speaker talks.
    mixed : bool
        Whether that speaker is in the same signal, so that the prediction may describe either.
    values : dict of str to float
        By regression target. The built-in model gives "arousal" and "valence", from -1 to 1.
    intervals : dict of str to (float, float)
        The 90% prediction interval of each value.
    baseline : str
        The source of the speaker baseline that was applied: "none", "recording", "stream" or "reference".
    """

    file: str
    start: float | None = None
    end: float | None = None
    label: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    votes: dict[str, Any] = field(default_factory=dict)
    refusal: Rejection | None = None
    lost_seconds: float = 0.0
    channel: int | None = None
    speaker: str = ""
    overlap: float = 0.0
    mixed: bool = False
    values: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    baseline: str = BaselineKind.NONE.value
    recording: str = field(default="", compare=False, repr=False)

    @property
    def is_predicted(self) -> bool:
        """False for a rejected input, and for a window without speech."""
        return self.refusal is None and bool(self.probabilities or self.values)

    @property
    def times(self) -> TimeRange:
        return TimeRange(self.start or 0.0, self.end or 0.0)

    @property
    def seconds(self) -> float:
        return self.times.seconds

    @property
    def confidence(self) -> float | None:
        """The probability of the most probable class."""
        return max(self.probabilities.values(), default=None)

    @property
    def is_doubtful(self) -> bool:
        """Whether the label's probability is under 60%, in the whole percent that outputs show."""
        return self.confidence is not None and round(self.confidence, 2) < DOUBTFUL_PROBABILITY

    @property
    def error(self) -> str | None:
        """The message of `refusal`."""
        return str(self.refusal) if self.refusal else None

    def get_interval(self, target: str) -> tuple[float, float]:
        """Return the interval of `target`, or its value twice if it has none."""
        return self.intervals.get(target, (self.values[target], self.values[target]))


def get_recording_key(utterance: Utterance) -> str:
    """Return the key that distinguishes recordings. In-memory recordings may share one `file`, such as "array"."""
    return utterance.file if utterance.audio is None else utterance.id
