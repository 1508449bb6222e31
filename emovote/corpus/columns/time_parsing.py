"""Parse time columns: the role and unit that a column's name implies, and the values in its cells."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from emovote.core.errors import EmovoteError
from emovote.core.text import truncate_text
from emovote.corpus.columns.names import strip_separators
from emovote.corpus.columns.values import SPREADSHEET_ERROR, is_missing
from emovote.corpus.records import RawRow

TIME_UNITS = ("s", "ms", "samples")
# "Frame" means a sample, 10 ms or a video frame, depending on the program.
AMBIGUOUS_UNIT = "uncertain"

_ROLE_BY_WORD = {
    **dict.fromkeys("start begin beginning onset from tmin xmin".split(), "start"),
    **dict.fromkeys("end stop finish until to tmax xmax".split(), "end"),
    **dict.fromkeys("duration dur length len".split(), "duration"),
    "offset": "offset",
}
_UNIT_BY_WORD = {
    # The last two are ELAN's ss.msec and hh:mm:ss.ms.
    **dict.fromkeys("s sec secs second seconds mmss hhmmss hms ssmsec hhmmssms".split(), "s"),
    **dict.fromkeys("ms msec msecs milli millis millisecond milliseconds".split(), "ms"),
    **dict.fromkeys("sample samples samp smp smpl".split(), "samples"),
    **dict.fromkeys(
        "frame frames index idx tick ticks us ns cs min mins minute minutes pal ntsc".split(), AMBIGUOUS_UNIT
    ),
}
_STOP_WORDS = (
    "(?:timestamp|time|ts|t|segment|seg|utterance|utt|clip|turn|chunk|audio|speech|region|interval|position|pos|at|in)*"
)
_UNIT = "|".join(_UNIT_BY_WORD)
_COLUMN_NAME = re.compile(
    f"{_STOP_WORDS}(?P<before>{_UNIT})??(?P<role>{'|'.join(_ROLE_BY_WORD)}){_STOP_WORDS}(?P<after>{_UNIT})?"
)
_UNIT_BY_COUNT_COLUMN = {
    "numsamples": "samples",
    "nsamples": "samples",
    "numframes": AMBIGUOUS_UNIT,
    "numframe": AMBIGUOUS_UNIT,
}
# Names are lower case here, so WordStart is one word. "end" must be a whole word, or "weekend" would match.
_ROLE_PATTERNS = {
    "start": re.compile(r"\b(start|begin)(of|time|pos|point)|(start|begin|onset|offset)\b"),
    "end": re.compile(r"\b(end|stop)(time|of[a-z]+)?\b"),
}
_MAX_NAME_LENGTH = 60

_PLAIN_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]*)?")
_TIME = re.compile(
    r"(?:(?P<days>\d{1,5}) days?,? )?(?:(?:(?P<hours>\d{1,5}):)?(?P<minutes>\d{1,9}):)?"
    r"\+?(?P<number>(?:\d{1,15}[.,]?\d*|[.,]\d+)(?:e[-+]?\d{1,2})?) ?(?P<unit>ms|msec|s|sec|secs|seconds?)?"
)
# In 1,234.5, 1.234,5 and 1 234,5, the first of two different marks is the thousands separator.
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(,(?=\d{3}(,\d{3})*\.\d)|\.(?=\d{3}(\.\d{3})*,\d)|[ '\u2019](?=\d{3}\b))")
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


class TimeColumn(NamedTuple):
    """`role` is "start", "end" or "duration". `unit` is one of `TIME_UNITS`, `AMBIGUOUS_UNIT`, or "" if unspecified."""

    name: str
    role: str
    unit: str


def find_time_columns(names: Iterable[str]) -> dict[str, TimeColumn]:
    """Return, by name, the columns whose entire name denotes a start, end or duration."""
    columns = {column.name: column for column in map(_parse_column_name, names) if column}
    # An offset is a start time, except in the pair onset and offset.
    offset_role = "end" if any("onset" in name for name in columns) else "start"
    return {
        name: column._replace(role=offset_role) if column.role == "offset" else column
        for name, column in columns.items()
    }


def _parse_column_name(name: str) -> TimeColumn | None:
    letters = strip_separators(name[:_MAX_NAME_LENGTH])
    if letters in _UNIT_BY_COUNT_COLUMN:
        return TimeColumn(name, "duration", _UNIT_BY_COUNT_COLUMN[letters])
    match = _COLUMN_NAME.fullmatch(letters)
    # "send" and "tend" are English words, not s + end and t + end.
    if not match or match["before"] == "s" or name == "tend":
        return None
    return TimeColumn(name, _ROLE_BY_WORD[match["role"]], _UNIT_BY_WORD.get(match["after"] or match["before"], ""))


def infer_time_role(name: str) -> str:
    """Return "start" or "end" for a name such as `word_start`, which may or may not select the audio; otherwise ""."""
    words = re.sub(r"[\W\d_]+", " ", name)
    return next((role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(words)), "")


class Seconds(float):
    """A time from a cell with an explicit unit, such as `1:30` or `250 ms`. A plain float has its column's unit."""


def is_missing_time(cell: str) -> bool:
    """Return whether a time is missing, and so means the file's start or end. A formula error does not count."""
    return is_missing(cell) and not SPREADSHEET_ERROR.fullmatch(cell)


def is_time(text: str) -> bool:
    return bool(_TIME.fullmatch(_normalize_time(text)))


def read_times(rows: Sequence[RawRow], column: str, unit: str) -> list[float | None]:
    """Return each row's time in `column`, unconverted, with None for a missing value."""
    cells = [row.cells.get(column, "") for row in rows]
    if unit in ("ms", "samples") and all(
        _GROUPED_INTEGER.fullmatch(cell) for cell in cells if "," in cell or "." in cell
    ):
        cells = [cell.replace(",", "").replace(".", "") for cell in cells]
    return [
        float(cell) if _PLAIN_NUMBER.fullmatch(cell) else _parse_time(row, column, cell)
        for row, cell in zip(rows, cells, strict=True)
    ]


def validate_decimal_marks(rows: Sequence[RawRow], columns: Sequence[str]) -> None:
    """Reject a value such as `1,234` if other times use a decimal point."""
    if not any("." in row.cells.get(column, "") for column in columns for row in rows):
        return
    for column in columns:
        for row in rows:
            text = row.cells.get(column, "")
            if "," in text and _GROUPED_INTEGER.fullmatch(text):
                raise EmovoteError(
                    f"{row.location}: the times use both '.' and ',', so '{text}' is ambiguous. "
                    "Write them with one decimal mark and no thousands separator."
                )


def _normalize_time(text: str) -> str:
    return _THOUSANDS_SEPARATOR.sub("", unicodedata.normalize("NFKC", text).lower())


def _parse_time(row: RawRow, column: str, cell: str) -> float | None:
    text = _normalize_time(cell)
    if is_missing_time(cell):
        return None
    match = _TIME.fullmatch(text)
    number = float(match["number"].replace(",", ".")) if match else math.inf
    if not match or not math.isfinite(number):
        raise EmovoteError(
            f"{row.location}: {column} = '{truncate_text(cell)}' is not a time. Write seconds (12.5) or 0:01:12.5. "
            f'If the column does not select the audio, pass `ignore_columns="{column}"`.'
        )
    if not (match["days"] or match["minutes"] or match["unit"]):
        return number
    days, hours, minutes = (int(match[field] or 0) for field in ("days", "hours", "minutes"))
    seconds = number / 1000 if match["unit"] in ("ms", "msec") else number
    return Seconds(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
