"""Recognize the files that hold emovote's predictions, so that they never become labels by accident."""

import re
from collections.abc import Sequence
from pathlib import Path

# The name of an empty point tier in a TextGrid, and the text of a point label in an Audacity label file.
# Unlike a comment, both survive saving in those programs.
PREDICTION_MARKER = "predicted by emovote"

_MAX_HEADER_LENGTH = 2**16
_PREDICT_COLUMN = re.compile("p_|lost_seconds$|talk_seconds$")
_FEATURE_COLUMNS = ["utterance", "file", "start", "end"]


def is_prediction_file(path: Path) -> bool:
    """Return whether a file is a marked TextGrid or label file, or a CSV or JSON Lines file that emovote wrote."""
    suffix = path.suffix.lower()
    if suffix in (".textgrid", ".txt"):
        return PREDICTION_MARKER.encode() in path.read_bytes().replace(b"\0", b"")  # also UTF-16 and Praat's binary
    if suffix not in (".csv", ".tsv", ".jsonl"):
        return False
    with path.open(encoding="utf-8", errors="ignore") as file:
        first_line = file.readline(_MAX_HEADER_LENGTH).replace("\0", "").lower()
    return is_output_table(re.findall(r'"(\w+)":' if suffix == ".jsonl" else r"\w+", first_line))


def is_output_table(columns: Sequence[str]) -> bool:
    """Return whether lower-case `columns` are those of the output of `predict`, `evaluate` or `features`."""
    is_from_predict = "error" in columns and any(map(_PREDICT_COLUMN.match, columns))
    is_from_evaluate = "utterance" in columns and "predicted" in columns
    return is_from_predict or is_from_evaluate or list(columns[:4]) == _FEATURE_COLUMNS
