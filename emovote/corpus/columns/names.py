"""Find a table's columns by their conventional names, and sample its rows.

Names are compared without case, whitespace or punctuation.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from itertools import chain
from typing import TypeVar

from emovote.core.errors import EmovoteError
from emovote.core.text import format_list, normalize_name
from emovote.corpus.records import CorpusOptions, RawRow

# Within each tuple, an earlier name has priority.
FILE_COLUMNS = (
    *("file", "path", "filename", "file_name", "file name", "filepath", "file_path", "audio", "wav"),
    *"audio_filepath audio_path audio_file audio_filename wav_path wav_file wav_filename sound_file".split(),
)
DIRECTORY_COLUMNS = ("folder", "directory", "dir", "subfolder")
LABEL_COLUMNS = ("emotion", "label")
FALLBACK_LABEL_COLUMNS = ("emo", "emotions", "labels", "emotion_label", "emo_class", "class", "category", "taxonomy")
SPEAKER_COLUMNS = tuple(
    name + suffix
    for name in ("speaker", "spk", "spkr", "talker", "actor", "participant", "subject", "subj")
    for suffix in ("", "_id", "_name", "_no", "_number", "_code")
)
RATER_COLUMNS = tuple(
    name + suffix
    for name in "rater annotator completed_by worker labeler labeller coder judge evaluator listener".split()
    for suffix in ("", "_id", "_name", "_no", "_number", "_code", "_email")
)
GENDER_COLUMNS = ("gender", "sex", "speaker_gender", "speaker_sex")
SENTENCE_COLUMNS = ("sentence", "sentence_id", "statement", "text", "transcript", "transcription", "prompt", "wrd")
PARTITION_COLUMNS = (
    "fold",
    "split",
    "set",
    "partition",
    "subset",
    "part",
    "split_set",
    "data_split",
    "dataset",
    "usage",
)

_VOTE_COLUMN = re.compile(r"votes[_ .:-](.+)")
_VOTE_TOTALS = ("total", "all", "count", "sum", "n", "num", "number")
_PROBED_ROW_COUNT = 9

Item = TypeVar("Item")


def strip_separators(name: str) -> str:
    return re.sub(r"[\W_]+", "", name)


def find_columns(columns: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return the `columns` that match one of `names`, in the order of `names`."""
    ranks = {strip_separators(name): rank for rank, name in enumerate(names)}
    matches = [column for column in columns if strip_separators(column) in ranks]
    return sorted(matches, key=lambda column: ranks[strip_separators(column)])


def find_label_columns(columns: Collection[str], label: str | None = None) -> list[str]:
    """Return the `columns` that `label` names or, by default, those with a conventional label name."""
    if label:
        return [name for name in map(normalize_name, split_column_names(label, columns)) if name in columns]
    return find_columns(columns, LABEL_COLUMNS) or find_columns(columns, FALLBACK_LABEL_COLUMNS)


def split_column_names(text: str | None, columns: Collection[str] = ()) -> list[str]:
    """Split `A,B,C` into names, unless the whole text is the name of one of `columns`."""
    if text and normalize_name(text) in columns:
        return [text]
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def find_vote_columns(columns: Iterable[str]) -> dict[str, str]:
    """Map each column `votes_<class>` to its class. Fewer than two such columns are not vote counts."""
    matches = filter(None, map(_VOTE_COLUMN.fullmatch, columns))
    class_by_column = {match[0]: match[1].strip() for match in matches if match[1] not in _VOTE_TOTALS}
    return class_by_column if len(class_by_column) > 1 else {}


def is_vote_count_request(label: str | None, columns: Collection[str]) -> bool:
    return normalize_name(label or "") == "votes" and "votes" not in columns


def has_labels(columns: Collection[str], label: str | None) -> bool:
    """Return whether a table has the column that `label` names or, by default, labels or vote counts."""
    accepts_counts = not label or is_vote_count_request(label, columns)
    return bool(find_label_columns(columns, label) or (accepts_counts and find_vote_columns(columns)))


def find_rater_column(
    source: str, rows: Sequence[RawRow], columns: Collection[str], options: CorpusOptions
) -> str | None:
    """Return `options.rater`, or else the conventionally named column that best distinguishes a recording's rows."""
    if options.rater:
        return require_column(source, options.rater, columns)
    assigned_names = [*split_column_names(options.label), *options.target, options.speaker or ""]
    candidates = [
        column for column in find_columns(columns, RATER_COLUMNS) if column not in map(normalize_name, assigned_names)
    ]
    return max(candidates, key=lambda column: len({(row.file, row.cells.get(column)) for row in rows}), default=None)


def find_metadata_columns(columns: Collection[str]) -> list[str]:
    """Return the label, speaker, gender and partition columns, which are unlikely to hold paths or times."""
    return find_columns(
        columns, (*LABEL_COLUMNS, *FALLBACK_LABEL_COLUMNS, *SPEAKER_COLUMNS, *GENDER_COLUMNS, *PARTITION_COLUMNS)
    )


def list_columns(rows: Iterable[RawRow]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(row.cells for row in rows)))


def require_column(source: str, name: str, columns: Collection[str]) -> str:
    """Return the normalized `name`, or raise an error that lists `columns` if it is not among them."""
    if normalize_name(name) in columns:
        return normalize_name(name)
    suggestions = get_close_matches(normalize_name(name), columns, n=1)
    hint = f" Did you mean '{suggestions[0]}'?" if suggestions else ""
    raise EmovoteError(f"{source}: Unknown column '{name}'.{hint} Columns: {format_list(columns)}.")


def sample_evenly(items: Sequence[Item], max_count: int) -> Sequence[Item]:
    """Return at most `max_count` evenly spaced items."""
    if len(items) <= max_count:
        return items
    return [items[index * len(items) // max_count] for index in range(max_count)]


def sample_readable_indices(rows: Sequence[RawRow]) -> list[int]:
    """Return the indices of a few evenly spaced rows whose audio can be decoded."""
    return [index for index in sample_evenly(range(len(rows)), _PROBED_ROW_COUNT) if rows[index].probe_audio()]
