"""The options of a prediction. `emovote --help` imports this module, so it imports no numpy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Real
from pathlib import Path
from typing import Any

from emovote.core.errors import EmovoteError
from emovote.core.options import declare_option

# "equal", "neutral=0.7,anger=0.2", or the same as a mapping.
PriorSource = str | Mapping[str, float]
# "auto", "none", or known neutral speech in any form that `predict` takes as its inputs.
BaselineSource = Any
AUTO_BASELINE, NO_BASELINE = "auto", "none"

_MIN_WINDOW_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    """The options that `Model`, the Python API, the command line and the server share."""

    sampling_rate: int | None = declare_option("The sampling rate of arrays, in Hz.", text_type=int, python_only=True)
    channel: int | str | None = declare_option(
        "Use only this channel, counted from 1, or 'all' to predict each one separately.", metavar="N|all"
    )
    turns: Any = declare_option(
        "Predict each speaker separately, by these turns: RTTM, a TextGrid, JSON or a table.",
        metavar="FILE|DIR",
        text_type=Path,
    )
    track: int | None = declare_option("Use this audio track, counted from 1, instead of the default.", text_type=int)
    timeline: bool = declare_option("Give one row per speech segment.", default=False, text_type=bool)
    window: float | None = declare_option(
        "Give one row per window of this many seconds and per speaker. A window without speech has empty cells.",
        metavar="SECONDS",
        text_type=float,
    )
    pause: float | None = declare_option(
        "A longer gap, in seconds, separates two speech segments; 0.4 in most recipes.",
        metavar="SECONDS",
        text_type=float,
    )
    classes: Sequence[str] | None = declare_option(
        "Predict only these classes, as in 'anger,neutral'.", metavar="A,B,C"
    )
    prior: PriorSource | None = declare_option(
        "The class prior: 'equal', or as in 'neutral=0.7'. By default, the model's own.", metavar="equal|A=0.7,..."
    )
    baseline: BaselineSource = declare_option(
        "The speaker baseline. 'auto' estimates it from each recording if the prior is mostly neutral, and 'none' "
        "turns it off. A path is known neutral speech: a recording, a directory, or a table with a speaker column.",
        default=AUTO_BASELINE,
        metavar="auto|none|PATH",
    )
    min_confidence: float = declare_option("Predict 'unsure' below this probability.", default=0.0, text_type=float)
    votes: bool = declare_option("Add each recognizer's vote to the rows.", default=False, text_type=bool)

    def __post_init__(self) -> None:
        window: object = self.window
        if window is None:
            return
        if isinstance(window, bool) or not (isinstance(window, Real) and _MIN_WINDOW_SECONDS <= float(window) < inf):
            raise EmovoteError(f"`window` must be a number of seconds, {_MIN_WINDOW_SECONDS} or more; got {window!r}.")
        object.__setattr__(self, "window", float(window))
        object.__setattr__(self, "timeline", True)  # windows are resampled from the timeline
