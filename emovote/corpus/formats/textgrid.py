"""Read Praat TextGrids. Each labeled interval of a tier is a row, and the other tiers are its columns."""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from emovote.core.errors import EmovoteError
from emovote.core.text import format_list, normalize_name, truncate_text
from emovote.corpus.columns.names import SENTENCE_COLUMNS, SPEAKER_COLUMNS, find_columns, find_label_columns
from emovote.corpus.records import TableRecord

_TRANSCRIPTION = re.compile(r"\b(words?|phones?|phonemes?|syllables?|ort|mau|kan|silences?|utterances?)\b")


class Interval(NamedTuple):
    start: float
    end: float
    text: str


Tiers = dict[str, list[Interval]]


def read_tiers(path: Path) -> Tiers:
    """Return the interval tiers by normalized name. A repeated name gets the tier's number as a suffix."""
    tiers: Tiers = {}
    for tier_number, (name, intervals) in enumerate(read_named_tiers(path), 1):
        key = normalize_name(name)
        tiers[f"{key} {tier_number}" if key in tiers else key] = intervals
    return tiers


def read_named_tiers(path: Path) -> list[tuple[str, list[Interval]]]:
    """Return the name and intervals of each interval tier. Point tiers are skipped."""
    import parselmouth
    from parselmouth.praat import call

    _validate_signature(path)
    tiers = []
    try:
        grid = parselmouth.read(str(path))
        for tier_number in range(1, call(grid, "Get number of tiers") + 1):
            if call(grid, "Is interval tier", tier_number):
                interval_numbers = range(1, call(grid, "Get number of intervals", tier_number) + 1)
                queries = ("Get start time of interval", "Get end time of interval", "Get label of interval")
                intervals = [
                    Interval(*(call(grid, query, tier_number, interval_number) for query in queries))
                    for interval_number in interval_numbers
                ]
                tiers.append((call(grid, "Get tier name", tier_number), intervals))
    except (parselmouth.PraatError, UnicodeError) as error:
        raise EmovoteError(f"{path}: this TextGrid cannot be read ({truncate_text(str(error), 100)}).") from None
    return tiers


def _validate_signature(path: Path) -> None:
    """Check the file signature, because Praat opens any format that it recognizes, including scripts."""
    with path.open("rb") as file:
        head = file.read(200).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
    if not re.match(rb'(File type = "ooTextFile[^"]*"\s+(Object class = )?"|ooBinaryFile\x08)TextGrid', head):
        raise EmovoteError(f"{path}: this is not a TextGrid.")


def is_transcription(tier: str) -> bool:
    return bool(_TRANSCRIPTION.search(tier))


def select_label_tiers(
    source: Path, names: Collection[str], requested_tiers: Sequence[str], *, allow_any_name: bool
) -> list[str]:
    """Return the label tiers, or [] if all are transcriptions. With `allow_any_name`, a sole candidate is accepted."""
    if requested_tiers:
        for name in requested_tiers:
            if normalize_name(name) not in names:
                raise EmovoteError(f"{source}: no TextGrid has an interval tier '{name}'. Tiers: {format_list(names)}.")
        return [normalize_name(name) for name in requested_tiers]
    metadata_tiers = find_columns(names, (*SPEAKER_COLUMNS, *SENTENCE_COLUMNS))
    candidates = [name for name in names if name not in metadata_tiers and not is_transcription(name)]
    label_tiers = find_label_columns(candidates)
    if len(label_tiers) == 1 or not candidates:
        return label_tiers
    if len(candidates) == 1 and allow_any_name:
        return candidates
    raise EmovoteError(
        f"{source}: set `tier` to the TextGrid tier that contains the labels, or pass `exclude='*.TextGrid'`. "
        f"Tiers: {format_list(names)}."
    )


def build_tier_records(path: Path, tiers: Tiers, requested_tiers: Sequence[str]) -> list[TableRecord]:
    other_tiers = [name for name in tiers if name not in requested_tiers and not find_label_columns([name])]
    records = []
    for name in requested_tiers:
        for interval_number, interval in enumerate(tiers.get(name, []), 1):
            if interval.text.strip():
                cells = {
                    other_tier: _get_text_at(tiers[other_tier], (interval.start + interval.end) / 2)
                    for other_tier in other_tiers
                }
                cells |= {"start (s)": repr(max(interval.start, 0.0)), "end (s)": repr(interval.end)}
                records.append(
                    (f"{path}, interval {interval_number}", cells | {"tier": name, "label": interval.text.strip()})
                )
    return records


def _get_text_at(intervals: Sequence[Interval], time: float) -> str:
    index = bisect_right(intervals, time, key=lambda interval: interval.start) - 1
    return intervals[index].text.strip() if index >= 0 and time < intervals[index].end else ""
