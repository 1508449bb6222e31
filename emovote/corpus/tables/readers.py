"""Read a table file with the reader for its suffix."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.text import format_list, normalize_name
from emovote.corpus.columns.names import find_columns, sample_evenly
from emovote.corpus.formats.manifests import MANIFEST_SUFFIXES, read_manifest
from emovote.corpus.records import RawTable, TableRecord
from emovote.corpus.tables.objects import build_table_from_objects, read_parquet
from emovote.corpus.tables.spreadsheets import DELIMITED_SUFFIXES, WORKBOOK_SUFFIXES, read_delimited, read_workbook

_SAMPLED_ROW_COUNT = 40
_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", *MANIFEST_SUFFIXES)


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(_TABLE_SUFFIXES)


def read_tables(path: Path, key_columns: Sequence[str] = (), sheets: Sequence[str] = ()) -> list[RawTable]:
    """Read a CSV, TSV, xlsx, Parquet or JSON file.

    Parameters
    ----------
    path : Path
    key_columns : sequence of str
        Expected column names, which help to locate the header row.
    sheets : sequence of str
        The sheets to read from a workbook; by default, those that most resemble tables of recordings.

    Returns
    -------
    list of RawTable
        One table, or one per sheet of a workbook.
    """
    key_columns = [normalize_name(column) for column in key_columns]
    if path.name.lower().endswith(MANIFEST_SUFFIXES):
        return [read_manifest(path)]
    if path.suffix.lower() == ".parquet":
        return [read_parquet(path)]
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return read_workbook(path, key_columns, sheets)
    return [_expand_json_regions(read_delimited(path, key_columns))]


def read_table(path: Path, key_columns: Sequence[str]) -> list[TableRecord]:
    """Return the non-empty rows of the file's one table that has any of `key_columns`."""
    tables = [
        table
        for table in read_tables(path, key_columns)
        if not table.records or find_columns(table.list_columns(), key_columns)
    ]
    if not tables:
        raise EmovoteError(f"{path}: no header with a '{key_columns[0]}' column.")
    if len(tables) > 1:
        raise EmovoteError(
            f"{path}: more than one sheet matches: {format_list(table.title for table in tables)}. Keep only one."
        )
    return tables[0].records


def _expand_json_regions(table: RawTable) -> RawTable:
    """Expand the JSON cell in which Label Studio's CSV export stores a recording's regions to one row per region."""
    sample = sample_evenly(table.records, _SAMPLED_ROW_COUNT)
    if not any(cell.startswith('[{"') for _, cells in sample for cell in cells.values()):
        return table
    objects = (
        (location, {column: _parse_json_cell(cell) for column, cell in cells.items()})
        for location, cells in table.records
    )
    return build_table_from_objects(table.source, table.title, objects)


def _parse_json_cell(cell: str) -> object:
    with suppress(ValueError, RecursionError):
        if cell.startswith("[{"):
            return json.loads(cell)
    return cell
