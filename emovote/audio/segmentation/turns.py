"""Time ranges, speaker turns, and the overlap between speakers."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class TimeRange(NamedTuple):
    """A start and an end, in seconds."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class SpeakerChannel(NamedTuple):
    """The key of a speaker track: a channel, a speaker, or a speaker on a channel. `channel=None` is the downmix."""

    channel: int | None = None
    speaker: str = ""

    def __str__(self) -> str:
        channel = f"channel {self.channel}" if self.channel else ""
        return ", ".join(filter(None, (self.speaker, channel)))


class Turn(NamedTuple):
    """A speaker turn. Times are in seconds, and `text` is its transcript, if there is one."""

    start: float
    end: float
    voice: SpeakerChannel
    text: str = ""


class TimeRangeSet:
    """The union of time ranges, as sorted and disjoint `ranges`."""

    def __init__(self, ranges: Iterable[tuple[float, float]] = ()) -> None:
        self.ranges: list[TimeRange] = []
        for start, end in sorted(ranges):
            if self.ranges and start <= self.ranges[-1].end:
                self.ranges[-1] = TimeRange(self.ranges[-1].start, max(self.ranges[-1].end, end))
            elif end > start:
                self.ranges.append(TimeRange(start, end))

    def intersect(self, start: float, end: float) -> list[TimeRange]:
        """Return the covered parts of the range from `start` to `end`."""
        intersections = []
        index = bisect_right(self.ranges, start, key=lambda time_range: time_range.end)
        while index < len(self.ranges) and self.ranges[index].start < end:
            intersections.append(TimeRange(max(self.ranges[index].start, start), min(self.ranges[index].end, end)))
            index += 1
        return intersections

    def measure_overlap(self, start: float, end: float) -> float:
        """Return the covered duration between `start` and `end`."""
        return sum(time_range.seconds for time_range in self.intersect(start, end))


def find_competing_speech(turns: Sequence[Turn]) -> dict[SpeakerChannel, TimeRangeSet]:
    """Map each speaker track, in order of its first turn, to the times at which any other track has a turn."""
    voices = dict.fromkeys(turn.voice for turn in sorted(turns, key=lambda turn: turn.start))
    return {voice: TimeRangeSet((turn.start, turn.end) for turn in turns if turn.voice != voice) for voice in voices}


def merge_turns(turns: Sequence[Turn], pause: float) -> list[Turn]:
    """Merge the turns of a speaker track across gaps under `pause` seconds in which no other track has a turn."""
    competing_speech = find_competing_speech(turns)
    merged_turns: list[Turn] = []
    last_indices: dict[SpeakerChannel, int] = {}
    for turn in sorted(turns, key=lambda turn: turn.start):
        previous = merged_turns[last_indices[turn.voice]] if turn.voice in last_indices else None
        if previous and _can_merge(previous, turn, pause, competing_speech[turn.voice]):
            merged_turns[last_indices[turn.voice]] = previous._replace(end=max(previous.end, turn.end))
        else:
            last_indices[turn.voice] = len(merged_turns)
            merged_turns.append(turn)
    return merged_turns


def _can_merge(previous: Turn, turn: Turn, pause: float, competing_speech: TimeRangeSet) -> bool:
    gap_seconds = turn.start - previous.end
    return gap_seconds <= 0 or (gap_seconds < pause and not competing_speech.intersect(previous.end, turn.start))
