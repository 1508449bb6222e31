"""Parse the columns that select a row's audio channel or track. The results are numbered from 1."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from emovote.core.errors import EmovoteError
from emovote.core.text import truncate_text
from emovote.corpus.columns.names import sample_readable_indices, strip_separators
from emovote.corpus.columns.values import is_missing
from emovote.corpus.records import RawRow

_ALL_CHANNELS = {"all", "both", "mono", "stereo", "mix", "mixed", "average", "default"}
_NUMBER_BY_SIDE = {"left": 1, "l": 1, "a": 1, "right": 2, "r": 2, "b": 2}
_NUMBER = re.compile(r"(?:ch|chan|channel|track)?[ _]?(\d{1,4})(?:\.0+)?")
_NAME_SUFFIX = "(?:id|no|nr|num|number|(?P<open>index|idx)|(?P<zero>from0|selector))?"


def _has_several_channels(row: RawRow) -> bool:
    audio_format = row.probe_audio()
    return audio_format is not None and audio_format.channels > 1


def _has_several_tracks(row: RawRow) -> bool:
    return row.probe_audio(track=2) is not None


@dataclass(frozen=True)
class AudioSelector:
    """How a table selects a channel or a track.

    `column_pattern` matches the names of the selecting columns. `has_several` tests whether a row's audio has more
    than one channel or track.
    """

    noun: str
    column_pattern: re.Pattern[str]
    has_several: Callable[[RawRow], bool]


CHANNEL = AudioSelector(
    "channel", re.compile(f"(?:audio|wav)?(?:channel|chan|chn|ch){_NAME_SUFFIX}"), _has_several_channels
)
TRACK = AudioSelector(
    "track", re.compile(f"(?:(?:audio)?track|audiostream|stream(?=index)){_NAME_SUFFIX}"), _has_several_tracks
)


def read_selector_columns(
    source: str,
    rows: Sequence[RawRow],
    columns: Collection[str],
    selector: AudioSelector,
    first_number: int | None,
    notes: list[str],
) -> list[int | None]:
    """Return each row's channel or track, numbered from 1. None selects all channels, or the default track.

    `first_number` is the table's number for the first one: 0, 1, or None to infer it. An inference is added to `notes`.
    """
    selections = {}
    for column in columns:
        if selector.column_pattern.fullmatch(strip_separators(column)):
            selections[column] = _read_selector_column(source, rows, column, selector, first_number, notes)
        elif _is_possible_selector(rows, column, selector):
            raise _build_ambiguity_error(
                source, column, selector, f"its name is ambiguous. If so, rename it '{selector.noun}'"
            )
    used_columns = [column for column in selections if any(selections[column])]
    if any(selections[column] != selections[used_columns[0]] for column in used_columns):
        raise EmovoteError(
            f"{source}: the columns '{used_columns[0]}' and '{used_columns[-1]}' give different {selector.noun}s. "
            "Name one in `ignore_columns`."
        )
    return selections[used_columns[0]] if used_columns else [None] * len(rows)


def _build_ambiguity_error(source: str, column: str, selector: AudioSelector, cause: str) -> EmovoteError:
    return EmovoteError(
        f"{source}: the column '{column}' may select the audio's {selector.noun}, but {cause}. "
        f'If the column means something else, pass `ignore_columns="{column}"`.'
    )


def _collect_selecting_cells(rows: Sequence[RawRow], column: str) -> set[str]:
    cells = {row.cells.get(column, "") for row in rows}
    return {cell for cell in cells if not is_missing(cell) and cell.lower() not in _ALL_CHANNELS}


def _has_selectable_audio(rows: Sequence[RawRow], selector: AudioSelector) -> bool:
    return any(selector.has_several(rows[index]) for index in sample_readable_indices(rows))


def _is_possible_selector(rows: Sequence[RawRow], column: str, selector: AudioSelector) -> bool:
    """Return whether a column such as `speaker_channel` or `side` holds channel numbers of multi-channel audio."""
    words = set(re.findall(r"[^\W\d_]+", column))
    if words & {"count", "num", "n"} or not (selector.noun in words or (selector is CHANNEL and column == "side")):
        return False
    cells = _collect_selecting_cells(rows, column)
    are_all_valid = all(cell.lower() in _NUMBER_BY_SIDE or _NUMBER.fullmatch(cell.lower()) for cell in cells)
    return bool(cells) and are_all_valid and _has_selectable_audio(rows, selector)


def _read_selector_column(
    source: str,
    rows: Sequence[RawRow],
    column: str,
    selector: AudioSelector,
    first_number: int | None,
    notes: list[str],
) -> list[int | None]:
    cells = _collect_selecting_cells(rows, column)
    matches = {cell: _NUMBER.fullmatch(cell.lower()) for cell in cells}
    numbers = {cell: int(match[1]) for cell, match in matches.items() if match}
    selections = {cell: _NUMBER_BY_SIDE[cell.lower()] for cell in cells if cell.lower() in _NUMBER_BY_SIDE}
    invalid_cells = sorted(cells - numbers.keys() - selections.keys())
    if invalid_cells:
        if _has_selectable_audio(rows, selector):
            raise _build_ambiguity_error(
                source, column, selector, f"'{truncate_text(invalid_cells[0])}' is not one. Write 1, 2, left or right"
            )
        return [None] * len(rows)  # a transmission channel, such as "phone" or "radio"
    if numbers:
        origin = _infer_first_number(source, column, set(numbers.values()), selector, first_number)
        selections |= {cell: number + 1 - origin for cell, number in numbers.items()}
        if first_number is None and "from" not in column and (origin == 0 or _has_selectable_audio(rows, selector)):
            notes.append(
                f"The column '{column}' selects the {selector.noun}, numbered from {origin}; see `first_channel`."
            )
    return [selections.get(row.cells.get(column, "")) for row in rows]


def _infer_first_number(
    source: str, column: str, numbers: set[int], selector: AudioSelector, first_number: int | None
) -> int:
    """Return the number of the first channel or track: 1, unless a value is 0 or the column name implies 0."""
    match = selector.column_pattern.fullmatch(strip_separators(column))
    if match and match["zero"]:
        return 0
    if first_number == 1 and 0 in numbers:
        raise EmovoteError(f"{source}: the column '{column}' contains 0, so `first_channel` cannot be 1.")
    if first_number is not None:
        return first_number
    if 0 in numbers:
        return 0
    if match and match["open"]:
        raise _build_ambiguity_error(source, column, selector, "an index may start at 0 or 1. Set `first_channel`")
    return 1
