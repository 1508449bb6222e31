"""Writers of predictions and feature tables as CSV or JSON Lines."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.inference.formatting import RowFormatter
from emovote.inference.prediction import Prediction
from emovote.report.escaping import format_csv_row, write_csv

if TYPE_CHECKING:
    import pandas

ROW_SUFFIXES = (".csv", ".jsonl")

RowWriter = Callable[[Prediction], None]


def validate_suffix(path: str | os.PathLike[str] | None, suffixes: Sequence[str]) -> None:
    if path and Path(path).suffix.lower() not in suffixes:
        raise EmovoteError(f"{path}: {make_unknown_name_error('file suffix', Path(path).suffix, suffixes)}")


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    is_csv = path.suffix.lower() == ".csv"
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for index, row in enumerate(rows):
            if is_csv and index == 0:
                file.write(format_csv_row(row))
            file.write(format_csv_row(row.values()) if is_csv else json.dumps(row) + "\n")


def format_header(suffix: str, columns: RowFormatter) -> str:
    return format_csv_row(columns.format_row(Prediction(""))) if suffix == ".csv" else ""


def format_row(suffix: str, columns: RowFormatter, prediction: Prediction) -> str:
    row = columns.format_row(prediction)
    return format_csv_row(row.values()) if suffix == ".csv" else json.dumps(row) + "\n"


def create_row_writer(stream: TextIO, suffix: str, columns: RowFormatter) -> RowWriter:
    """Write the header, if the format has one, and return a function that writes one prediction and flushes it."""
    stream.write(format_header(suffix, columns))

    def write_prediction(prediction: Prediction) -> None:
        stream.write(format_row(suffix, columns, prediction))
        stream.flush()

    return write_prediction


def write_feature_table(path: Path, metadata: "pandas.DataFrame", features: "pandas.DataFrame") -> None:
    """Write each value with the fewest digits that round-trip, and NaN as an empty cell."""
    pairs = zip(metadata.to_numpy(), features.to_numpy(), strict=True)
    rows = ([*cells, *np.where(np.isnan(vector), "", vector.astype(str))] for cells, vector in pairs)
    write_csv(path, chain([[*metadata.columns, *features.columns]], rows))
